-- What outlasts stalled clients, restarts and promotions. All of it is private.

-- Commits whatever working out its argument did, as in `CALL committed(end_run($1))`. A plain statement commits only
-- after the client has sent its last bytes and taken the answer, and would hold its locks while the client stalls.
CREATE PROCEDURE committed(INOUT answer anyelement) LANGUAGE plpgsql AS $$
BEGIN
    -- The functions take a lock, and must then see what its last holder wrote.
    IF current_setting('transaction_isolation') NOT IN ('read committed', 'read uncommitted') THEN
        RAISE 'Behind a pooler, the gateway cannot choose its isolation level. Run ALTER ROLE % SET %',
            quote_ident(current_user), 'default_transaction_isolation = ''read committed''';
    END IF;
    COMMIT;
END $$;

-- Ends the sessions that hold a lock which others need, and have waited 4 s for their client. Returns how many.
-- That is one of the log's advisory locks, or a row that this application has changed.
CREATE FUNCTION end_stalled_sessions() RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity AS session
        WHERE datname = current_database() AND wait_event IN ('ClientRead', 'ClientWrite')
            AND xact_start IS NOT NULL AND state_change < clock_timestamp() - interval '4 seconds'
            AND coalesce(
                (
                    SELECT bool_and(objid <> 0) FROM pg_locks  -- 0 is for `copy-log` and migrations, which take long
                    WHERE pg_locks.pid = session.pid AND locktype = 'advisory' AND classid = 1280068935
                ),
                backend_xid IS NOT NULL AND application_name = current_setting('application_name')
            )
    );
EXCEPTION WHEN insufficient_privilege THEN
    RETURN 0;
END $$;

-- One row for each start of the server on which a gateway has run. No gateway writes before it exists.
CREATE TABLE restart (
    number bigint PRIMARY KEY,          -- it follows the clock, since a promotion can lose a row
    first_transaction bigint NOT NULL,  -- the requests that ended before have lower ones, and all later have higher
    whole_until timestamptz,            -- of a crash or a promotion: the latest time up to which nothing can be lost
    reporter bigint                     -- the run that tells the operator of that
);
ALTER TABLE uptime ADD restart bigint, ADD server_started_at timestamptz;

-- The latest batch of records that each run has committed. The run learns from it what a promotion lost, and retention
-- which requests may be written again. It outlasts the lease.
CREATE TABLE run_progress (
    run bigint PRIMARY KEY,
    batch bigint NOT NULL,
    at timestamptz NOT NULL DEFAULT now()
) WITH (fillfactor = 20);

-- Null until a gateway has noted it.
CREATE FUNCTION latest_restart() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT restart FROM uptime WHERE server_started_at = pg_postmaster_start_time());
END $$;

CREATE OR REPLACE FUNCTION note_reachable(was_away boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    noted restart;
BEGIN
    IF latest_restart() IS NULL THEN
        SELECT
            greatest(max(number) + 1, extract(epoch FROM now()) * 1e6), pg_current_xact_id()::text::bigint,
            CASE WHEN count(*) > 0 AND NOT EXISTS (SELECT FROM uptime) THEN greatest(
                (SELECT max(renewed_at) FROM run), (SELECT max(at) FROM run_progress), to_timestamp(max(number) / 1e6)
            ) END,
            NULL
        INTO noted FROM restart;
        INSERT INTO uptime (restart, server_started_at) VALUES (noted.number, pg_postmaster_start_time())
        ON CONFLICT (is_only_row) DO UPDATE SET
            restart = excluded.restart, server_started_at = excluded.server_started_at, reachable_since = DEFAULT,
            piece_generation = DEFAULT
        WHERE uptime.server_started_at IS DISTINCT FROM excluded.server_started_at;
        IF FOUND THEN
            INSERT INTO restart SELECT (noted).*;
            DELETE FROM run_progress WHERE at < now() - interval '7 days' AND run NOT IN (SELECT id FROM run);
        END IF;
    ELSIF was_away THEN
        UPDATE uptime SET reachable_since = now();
    END IF;
END $$;

-- What a gateway must know after a restart. Only the first to ask is told of a crash or a promotion, and it may ask
-- again, since the answer can be lost.
CREATE FUNCTION look_back(run_id bigint, known_restart bigint, OUT last_batch bigint, OUT whole_until_utc text)
LANGUAGE plpgsql AS $$
BEGIN
    last_batch := coalesce((SELECT batch FROM run_progress WHERE run = run_id), 0);
    WITH claimed AS (
        UPDATE restart SET reporter = run_id
        WHERE whole_until IS NOT NULL AND (reporter IS NULL OR reporter = run_id AND number > known_restart)
        RETURNING whole_until
    )
    SELECT to_char(min(whole_until) AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS') INTO whole_until_utc FROM claimed;
END $$;

-- For the requests of a living run whose ends were lost. They pass to a run that ends at once.
CREATE FUNCTION interrupt_requests(run_id bigint, ids text[]) RETURNS integer
LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM share_log_lock(), pg_advisory_xact_lock(run_id);
    INSERT INTO run (id, node) VALUES (-run_id, '');
    UPDATE request SET run = -run_id WHERE run = run_id AND outcome = 'running' AND id = ANY (ids);
    RETURN end_run(-run_id);
END $$;

-- Pruning a request leaves its charge in `unrecorded_charge`, where its gateway may not be done with it.
CREATE FUNCTION note_pruned_charges() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO unrecorded_charge (request_id, cost) SELECT id, cost FROM deleted LEFT JOIN run_progress USING (run)
    -- A gateway that froze just after its last write may repeat that, and has yet to settle.
    WHERE cost <> 0 AND (
        outcome = 'interrupted' OR deleted.batch = run_progress.batch
        OR started_at + duration_ms * interval '1 ms' > run_progress.at - interval '5 minutes'
    )
    ON CONFLICT (request_id) DO UPDATE SET cost = excluded.cost;
    RETURN NULL;
END $$;
CREATE TRIGGER charges_outlast_requests AFTER DELETE ON request REFERENCING OLD TABLE AS deleted
FOR EACH STATEMENT EXECUTE FUNCTION note_pruned_charges();

-- Cancelling other gateways' requests. These say whether any was running.

CREATE FUNCTION cancel_requests(ids text[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    requests cancellation[] := ARRAY(
        SELECT (run, id)::cancellation FROM request WHERE outcome = 'running' AND id = ANY (ids)
    );
BEGIN
    INSERT INTO cancellation SELECT * FROM unnest(requests) ON CONFLICT DO NOTHING;
    PERFORM pg_notify('gateway_' || run, 'cancel') FROM unnest(requests);
    RETURN FOUND;
END $$;

CREATE FUNCTION forget_cancellations(run_id bigint, ids text[]) RETURNS boolean LANGUAGE sql AS $$
    DELETE FROM cancellation WHERE run = run_id AND request_id = ANY (ids) RETURNING true
$$;

-- What each gateway last said of itself. It outlasts the lease, so that a dead gateway can be shown.
CREATE TABLE node_status (
    run bigint PRIMARY KEY,
    name text NOT NULL,
    status text NOT NULL,  -- a JSON object
    started_at timestamptz NOT NULL DEFAULT now(),
    seen_at timestamptz NOT NULL DEFAULT now()
) WITH (fillfactor = 20);

-- Null is for a gateway that stops in good order.
CREATE FUNCTION report_status(run_id bigint, node_name text, reported text) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '1s' AS $$
BEGIN
    DELETE FROM node_status WHERE seen_at < now() - interval '1 day' OR run = run_id AND reported IS NULL;
    IF reported IS NOT NULL THEN
        PERFORM set_config('synchronous_commit', 'off', true);
        INSERT INTO node_status VALUES (run_id, node_name, reported)
        ON CONFLICT (run) DO UPDATE SET status = reported, seen_at = now();
    END IF;
    RETURN true;
END $$;
