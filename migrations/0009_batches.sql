-- Files and batches. As in `request`, `key_name`, `end_user` and `started_at` say whose each is.
-- The other times are Unix seconds.

CREATE TABLE batch_file (
    id TEXT PRIMARY KEY,
    key_name TEXT,
    end_user TEXT,  -- of every line in it
    purpose TEXT NOT NULL,
    filename TEXT NOT NULL,
    started_at TEXT NOT NULL,
    expires_at INTEGER NOT NULL,
    is_whole INTEGER NOT NULL,  -- otherwise it is still being written, or is being deleted
    bytes INTEGER NOT NULL,
    lines INTEGER NOT NULL,
    outline TEXT  -- JSON: what was found in the lines of an upload
) STRICT;
CREATE INDEX batch_file_expiry ON batch_file (expires_at);

-- A result has the number of the line that it answers.
CREATE TABLE file_line (
    file TEXT NOT NULL,
    number INTEGER NOT NULL,
    custom_id TEXT,  -- null where the line is no request
    end_user TEXT,
    request_id TEXT,  -- the request that gave a result, or the one that a line replays
    is_masked INTEGER NOT NULL,
    data BLOB,  -- null once it is erased or has expired
    part INTEGER NOT NULL,  -- from 0. A long line of an upload has several, and only the first has the custom_id
    tag BLOB,  -- in a sealed log: of the whole line, in its first part
    PRIMARY KEY (file, number, part)
) STRICT;

CREATE TABLE batch (
    id TEXT PRIMARY KEY,
    key_name TEXT,
    team TEXT,
    end_user TEXT,
    endpoint TEXT,  -- null for a replay, whose lines each go to their original's
    models TEXT NOT NULL,  -- a JSON list
    may_go_outside INTEGER NOT NULL,  -- to upstreams that are not private
    input_file TEXT NOT NULL,
    output_file TEXT NOT NULL,
    error_file TEXT NOT NULL,
    output_seconds INTEGER NOT NULL,  -- how long those two last
    metadata TEXT,  -- JSON
    errors TEXT,  -- JSON: why it failed
    status TEXT NOT NULL,
    started_at TEXT NOT NULL,
    expires_at INTEGER NOT NULL,
    cancelling_at INTEGER,
    ended_at INTEGER,
    run INTEGER,  -- the gateway that last took it on
    total INTEGER NOT NULL,
    completed INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    reasoning_tokens INTEGER NOT NULL
) STRICT;
CREATE INDEX batch_unfinished ON batch (id) WHERE ended_at IS NULL;

CREATE INDEX request_replay ON request (replay_of) WHERE replay_of IS NOT NULL;
