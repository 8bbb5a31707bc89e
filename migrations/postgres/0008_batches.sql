-- Files and batches. As in `request`, `key_name`, `end_user` and `started_at` say whose each is.
-- The other times are Unix seconds.

CREATE TABLE batch_file (
    id text COLLATE "C" PRIMARY KEY,
    key_name text,
    end_user text,  -- of every line in it
    purpose text NOT NULL,
    filename text NOT NULL,
    started_at timestamptz NOT NULL,
    expires_at bigint NOT NULL,
    is_whole boolean NOT NULL,  -- otherwise it is still being written, or is being deleted
    bytes bigint NOT NULL,
    lines bigint NOT NULL,
    outline text  -- JSON: what was found in the lines of an upload
);
CREATE INDEX batch_file_expiry ON batch_file (expires_at);

-- A result has the number of the line that it answers.
CREATE TABLE file_line (
    file text COLLATE "C" NOT NULL,
    number bigint NOT NULL,
    custom_id text,  -- null where the line is no request
    end_user text,
    request_id text,  -- the request that gave a result, or the one that a line replays
    is_masked boolean NOT NULL,
    data bytea,  -- null once it is erased or has expired
    part integer NOT NULL,  -- from 0. A long line of an upload has several, and only the first has the custom_id
    tag bytea,  -- in a sealed log: of the whole line, in its first part
    PRIMARY KEY (file, number, part)
);

CREATE TABLE batch (
    id text COLLATE "C" PRIMARY KEY,
    key_name text,
    team text,
    end_user text,
    endpoint text,  -- null for a replay, whose lines each go to their original's
    models text NOT NULL,  -- a JSON list
    may_go_outside boolean NOT NULL,  -- to upstreams that are not private
    input_file text COLLATE "C" NOT NULL,
    output_file text COLLATE "C" NOT NULL,
    error_file text COLLATE "C" NOT NULL,
    output_seconds bigint NOT NULL,  -- how long those two last
    metadata text,  -- JSON
    errors text,  -- JSON: why it failed
    status text NOT NULL,
    started_at timestamptz NOT NULL,
    expires_at bigint NOT NULL,
    cancelling_at bigint,
    ended_at bigint,
    run bigint,  -- the gateway that last took it on
    total bigint NOT NULL,
    completed bigint NOT NULL,
    failed bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL
);
CREATE INDEX batch_unfinished ON batch (id) WHERE ended_at IS NULL;

CREATE INDEX request_replay ON request (replay_of) WHERE replay_of IS NOT NULL;

-- The planner's statistics are samples of the values, which `erase` would not reach.
ALTER TABLE batch_file ALTER end_user SET STATISTICS 0, ALTER filename SET STATISTICS 0;
ALTER TABLE file_line ALTER custom_id SET STATISTICS 0, ALTER end_user SET STATISTICS 0, ALTER data SET STATISTICS 0,
    ALTER tag SET STATISTICS 0;
ALTER TABLE batch ALTER end_user SET STATISTICS 0, ALTER metadata SET STATISTICS 0;
