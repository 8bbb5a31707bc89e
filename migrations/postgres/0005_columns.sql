-- What changes in the existing tables, views and functions: new columns, which are null in older rows, slots by
-- priority, and budgets for a week. `write_batch` also uses tables that the next migrations make in this transaction.

ALTER TABLE request ADD COLUMN cost_source text;
ALTER TABLE request ADD COLUMN holds_erased boolean;  -- its stored response has a turn that was erased
ALTER TABLE request ADD COLUMN request_masked boolean, ADD COLUMN reply_masked boolean;
ALTER TABLE request ADD COLUMN cached_from text;
ALTER TABLE reply ADD COLUMN cache_digest text;  -- by which an identical request finds it
CREATE INDEX reply_cache ON reply (cache_digest, request) WHERE cache_digest IS NOT NULL;
ALTER TABLE request ADD COLUMN batch_id text, ADD COLUMN replay_of text COLLATE "C";
ALTER TABLE attempt ADD COLUMN billed text;  -- a JSON list: the counts of each call of a model
ALTER TABLE attempt ADD COLUMN cost_source text;  -- for its request, if the gateway dies

-- The planner's statistics are samples of the values, which `erase` would not reach.
ALTER TABLE reply ALTER cache_digest SET STATISTICS 0;

-- The few requests that had several attempts, whose cost may be shared between upstreams.
CREATE INDEX attempt_second ON attempt (request) WHERE number = 2;

CREATE OR REPLACE VIEW requests AS
SELECT
    id, started_at, node, key_name, end_user, client_ip, user_agent, client_request_id, endpoint, model, stream,
    status, outcome,
    error || coalesce((SELECT ': ' || text FROM error_detail WHERE request = seq AND attempt = 0), '') AS error,
    upstream, upstream_model, finish_reason, prompt_tokens, completion_tokens, cached_tokens, usage_estimated, cost,
    queue_ms, first_token_ms, duration_ms,
    (
        SELECT coalesce(readable #>> '{choices,0,message,content}', readable #>> '{choices,0,text}')
        FROM reply, without_nul(reply.json::json) AS readable WHERE reply.request = seq
    ) AS response_text,
    (SELECT whole_request(body) FROM body WHERE body.request = seq) AS request_json,
    (SELECT reply.json::json FROM reply WHERE reply.request = seq) AS response_json,
    team, conversation_id, waited_for, content_missing, cost_source, request_masked, reply_masked,
    cached_from, batch_id, replay_of
FROM request;

CREATE OR REPLACE VIEW attempts AS
SELECT
    request.id AS request_id, number, attempt.upstream, attempt.upstream_model, upstream_request_id, private,
    attempt.started_at, attempt.duration_ms, attempt.status, attempt.outcome, error_code,
    attempt.error || coalesce(
        (SELECT ': ' || text FROM error_detail AS detail WHERE detail.request = seq AND detail.attempt = number), ''
    ) AS error,
    changes::json, resumed_at, attempt.cost, billed::json
FROM attempt JOIN request ON request.seq = attempt.request;

-- Slots are wanted by priority: high, normal and low.
ALTER TABLE slot_share DROP COLUMN wanted, ADD COLUMN by_priority integer[] NOT NULL DEFAULT '{0,0,0}';
ALTER TABLE slot_share
ADD COLUMN wanted integer GENERATED ALWAYS AS (by_priority[1] + by_priority[2] + by_priority[3]) STORED;

ALTER TABLE slot_share ADD COLUMN preemptible integer NOT NULL DEFAULT 0;  -- of those held, by lines of batches

-- How many slots each gateway must take back from lines, so that there is one for each request that is not low.
CREATE FUNCTION slots_to_preempt(of_upstream text) RETURNS TABLE (holder bigint, slots bigint) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT run, least(preemptible, lacking - earlier)::bigint FROM (
        SELECT run, preemptible, sum(preemptible) OVER (ORDER BY run) - preemptible AS earlier,
            sum(by_priority[1] + by_priority[2]) OVER () - greatest(min(max_active) OVER () - sum(held) OVER (), 0)
                AS lacking
        FROM slot_share WHERE upstream = of_upstream AND held + wanted > 0
    ) AS share WHERE preemptible > 0 AND lacking > earlier;
END $$;

-- Whom the free slots are due to. Within a priority it is one each in turn, beginning with the gateway that was served
-- the longest ago. Where the gateways' files disagree, the lowest limit counts.
CREATE OR REPLACE FUNCTION slots_due(of_upstream text) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    free integer;
BEGIN
    SELECT least(min(max_active) - sum(held), sum(wanted)) INTO free FROM slot_share
    WHERE upstream = of_upstream AND held + wanted > 0;
    IF coalesce(free, 0) <= 0 THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(
        SELECT run FROM slot_share, unnest(by_priority) WITH ORDINALITY AS line (requests, priority),
            generate_series(1, least(requests, free)) AS turn
        WHERE upstream = of_upstream ORDER BY priority, turn, served_at, run LIMIT free
    );
END $$;

-- For each upstream, gives the number of slots granted, how many requests of each priority are left waiting, and
-- how many slots to preempt. Those that only ask come after those of their priority that wait, and are not kept.
CREATE OR REPLACE FUNCTION update_slots(run_id bigint, own_epoch bigint, is_reclaim boolean, sent jsonb) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '3s' SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    told record;
    wants integer[];
    given integer;
    lacking record;
    to_preempt integer;
    grants jsonb := '{}';
BEGIN
    PERFORM enter_channel(run_id, 'slots', own_epoch, is_reclaim);
    FOR told IN
        SELECT * FROM jsonb_to_recordset(sent) AS (
            upstream text, max_active numeric, held integer, waiting integer[], asking integer[], preemptible integer
        )
        ORDER BY hashtext(upstream)
    LOOP
        PERFORM pg_advisory_xact_lock(1280068937, hashtext(told.upstream));
        wants := ARRAY(SELECT waiting + asking FROM unnest(told.waiting, told.asking) AS line (waiting, asking));
        INSERT INTO slot_share (upstream, run, max_active, held, by_priority, preemptible)
        VALUES (told.upstream, run_id, told.max_active, told.held, wants, told.preemptible)
        ON CONFLICT (upstream, run) DO UPDATE SET
            max_active = excluded.max_active, held = excluded.held, by_priority = excluded.by_priority,
            preemptible = excluded.preemptible;
        given := 0;
        IF 0 < ANY (wants) THEN
            given := cardinality(array_positions(slots_due(told.upstream), run_id));
            wants := ARRAY(
                SELECT greatest(0, least(waiting, sum(waiting + asking) OVER (ORDER BY priority) - asking - given))
                FROM unnest(told.waiting, told.asking) WITH ORDINALITY AS line (waiting, asking, priority)
                ORDER BY priority
            );
            UPDATE slot_share SET
                held = held + given, by_priority = wants,
                served_at = CASE WHEN given > 0 THEN clock_timestamp() ELSE served_at END
            WHERE (upstream, run) = (told.upstream, run_id);
        END IF;
        to_preempt := 0;
        IF EXISTS (SELECT FROM slot_share WHERE upstream = told.upstream AND preemptible > 0) THEN
            FOR lacking IN SELECT * FROM slots_to_preempt(told.upstream) LOOP
                IF lacking.holder = run_id THEN
                    to_preempt := lacking.slots;
                ELSE
                    PERFORM pg_notify('gateway_' || lacking.holder, 'slots');
                END IF;
            END LOOP;
        END IF;
        grants := grants || jsonb_build_object(told.upstream, jsonb_build_array(given, wants, to_preempt));
        PERFORM pg_notify('gateway_' || run, 'slots') FROM unnest(slots_due(told.upstream)) AS run;
    END LOOP;
    RETURN grants;
END $$;

DROP FUNCTION write_batch;

-- Each record is a request's whole state, so writing it twice changes nothing, and its true end replaces
-- `interrupted`. gateway/audit/commit/postgres_batch.py makes the arguments.
CREATE FUNCTION write_batch(
    run_id bigint, known_restart bigint, batch_number bigint, commit_level text, known_generation uuid, digests bytea[],
    contents bytea[], records jsonb, new_events jsonb,
    OUT seqs bigint[],  -- null for a record whose row has gone, of which nothing was written
    OUT piece_ids bigint[], OUT generation text,
    OUT conversations text[]  -- only in a sealed log, whose gateways authenticate them with their next write
) LANGUAGE plpgsql SET timezone = 'UTC' SET lock_timeout = '3s' SET plan_cache_mode = force_generic_plan
-- A plan that was made while a table was empty would otherwise go on reading all of it.
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    node_name text;
    item jsonb;
    sent request;
    kept request;
    has_body boolean;
    body_pieces bigint[];
    message_ids bigint[];
    charges spend[] := '{}';
BEGIN
    PERFORM set_config('synchronous_commit', commit_level, true), share_log_lock(), pg_advisory_xact_lock(run_id);
    SELECT node, piece_generation INTO node_name, generation FROM run, uptime
    WHERE id = run_id AND restart = known_restart AND server_started_at = pg_postmaster_start_time();
    IF NOT FOUND THEN
        RAISE 'The lease was lost' USING ERRCODE = 'GW001';
    END IF;
    IF known_generation IS NOT NULL AND known_generation::text IS DISTINCT FROM generation THEN
        RAISE 'Pieces may have been deleted' USING ERRCODE = 'GW002';
    END IF;
    INSERT INTO run_progress VALUES (run_id, batch_number)
    ON CONFLICT (run) DO UPDATE SET batch = greatest(run_progress.batch, batch_number), at = now();

    IF cardinality(digests) > 0 THEN
        INSERT INTO piece (sha256, json)
        SELECT digest, convert_from(contents[place], 'UTF8') FROM unnest(digests) WITH ORDINALITY new (digest, place)
        WHERE (SELECT id FROM piece WHERE sha256 = digest) IS NULL ORDER BY digest
        ON CONFLICT DO NOTHING;
        piece_ids := ARRAY(SELECT (SELECT id FROM piece WHERE sha256 = digest) FROM unnest(digests) AS digest);
    END IF;

    FOR item IN SELECT jsonb_array_elements(records) LOOP
        sent := jsonb_populate_record(NULL::request, item);
        sent.run := run_id;
        sent.node := node_name;
        sent.batch := batch_number;
        sent.ended_in := CASE WHEN sent.outcome <> 'running' THEN pg_current_xact_id() END;
        SELECT * INTO kept FROM request WHERE id = sent.id;
        IF NOT FOUND AND item ? 'has_row' THEN  -- a promotion lost it, or retention took it for ended
            seqs := array_append(seqs, NULL);
            conversations := array_append(conversations, NULL);
            CONTINUE;
        ELSIF NOT FOUND THEN
            sent.seq := nextval('request_seq_seq');
            kept := sent;
            kept.cost := NULL;
            IF item ? 'may_be_charged' THEN  -- the row that this leaves keeps `settle_request` from charging it too
                INSERT INTO unrecorded_charge AS charge (request_id) VALUES (sent.id)
                ON CONFLICT (request_id) DO UPDATE SET at = now() RETURNING charge.cost INTO kept.cost;
            END IF;
            sent.user_budgets := CASE sent.outcome WHEN 'running' THEN sent.user_budgets END;
            has_body := item ? 'rest';
            body_pieces := ARRAY(
                SELECT CASE WHEN id < 0 THEN piece_ids[-id] ELSE id END
                FROM unnest((item ->> 'pieces')::bigint[]) AS id
            );
            message_ids := body_pieces[(item -> 'first_message')::integer:(item -> 'last_message')::integer];
            sent.last_piece := CASE WHEN item ? 'earlier_turns' THEN message_ids[cardinality(message_ids)] END;
            sent.conversation_id := conversation_of(sent, item, message_ids);
            INSERT INTO request SELECT (sent).*;
            kept.conversation_id := sent.conversation_id;
            IF item ? 'findings' THEN
                INSERT INTO finding SELECT kept.seq, ordinality, guard, detector, action, position
                FROM jsonb_populate_recordset(NULL::finding, item -> 'findings') WITH ORDINALITY;
            END IF;
            IF has_body THEN
                INSERT INTO body VALUES (
                    kept.seq,
                    body_pieces,
                    item -> 'fields',
                    convert_from(contents[(item -> 'rest')::integer], 'UTF8'),
                    (item -> 'first_message')::integer,
                    (item -> 'last_message')::integer
                );
            END IF;
        ELSIF kept.batch > batch_number THEN  -- this batch was given up on, and has arrived after its successor
            seqs := seqs || kept.seq;
            conversations := array_append(conversations, kept.conversation_id);
            CONTINUE;
        ELSE
            UPDATE request SET
                batch = batch_number, outcome = sent.outcome, status = sent.status, error = sent.error,
                upstream = sent.upstream, upstream_model = sent.upstream_model, finish_reason = sent.finish_reason,
                prompt_tokens = sent.prompt_tokens, completion_tokens = sent.completion_tokens,
                cached_tokens = sent.cached_tokens, usage_estimated = sent.usage_estimated, cost = sent.cost,
                queue_ms = sent.queue_ms, first_token_ms = sent.first_token_ms, duration_ms = sent.duration_ms,
                waited_for = sent.waited_for, cost_source = sent.cost_source, reply_masked = sent.reply_masked,
                corrected_in = CASE WHEN outcome IN ('running', sent.outcome) THEN corrected_in ELSE sent.ended_in END,
                ended_in = CASE WHEN sent.outcome <> 'running' THEN coalesce(ended_in, sent.ended_in) END,
                user_budgets = CASE sent.outcome WHEN 'running' THEN user_budgets END
            WHERE seq = kept.seq
            RETURNING EXISTS (SELECT FROM body WHERE body.request = kept.seq) INTO has_body;
        END IF;
        seqs := seqs || kept.seq;

        INSERT INTO attempt
        SELECT
            kept.seq, ordinality, upstream, upstream_model, private, started_at, upstream_request_id, duration_ms,
            status, outcome, error_code, error,
            CASE WHEN has_body OR strpos(changes, '.') = 0 THEN changes ELSE without_content(changes) END,
            resumed_at, prompt_tokens, cost, billed, cost_source
        FROM jsonb_populate_recordset(NULL::attempt, item -> 'attempts') WITH ORDINALITY
        ON CONFLICT (request, number) DO UPDATE SET
            upstream_request_id = excluded.upstream_request_id, duration_ms = excluded.duration_ms,
            status = excluded.status, outcome = excluded.outcome, error_code = excluded.error_code,
            error = excluded.error, changes = excluded.changes, resumed_at = excluded.resumed_at,
            prompt_tokens = excluded.prompt_tokens, cost = excluded.cost, billed = excluded.billed,
            cost_source = excluded.cost_source;
        IF has_body AND item ? 'reply' THEN
            INSERT INTO reply VALUES (
                kept.seq, convert_from(contents[(item -> 'reply')::integer], 'UTF8'), item ->> 'cache_digest'
            ) ON CONFLICT DO NOTHING;
        END IF;
        IF item ? 'tool_calls' THEN
            INSERT INTO tool_call SELECT kept.seq, ordinality, name, source, server, call_id, path
            FROM jsonb_populate_recordset(NULL::tool_call, item -> 'tool_calls') WITH ORDINALITY ON CONFLICT DO NOTHING;
        END IF;
        IF item ? 'provider_ids' AND EXISTS (
            SELECT FROM request WHERE seq = kept.seq AND content_missing IS DISTINCT FROM 'erased'
        ) THEN
            INSERT INTO provider_id SELECT kept.seq, digest, upstream
            FROM jsonb_populate_recordset(NULL::provider_id, item -> 'provider_ids') ON CONFLICT DO NOTHING;
        END IF;
        IF has_body AND item ? 'error_details' THEN
            INSERT INTO error_detail SELECT kept.seq, key::integer, value FROM jsonb_each_text(item -> 'error_details')
            ON CONFLICT DO NOTHING;
        END IF;
        IF item ? 'proof' THEN  -- the salts are written once, so that an erasure's deletion of them holds
            INSERT INTO request_proof SELECT kept.seq, sender_salt, content_salt, sender, content, version, tag
            FROM jsonb_populate_record(NULL::request_proof, item -> 'proof')
            ON CONFLICT (request) DO UPDATE SET
                sender = excluded.sender, content = excluded.content, version = excluded.version, tag = excluded.tag;
            conversations := array_append(conversations, kept.conversation_id);
        END IF;
        IF coalesce(sent.cost, 0) <> coalesce(kept.cost, 0) THEN
            charges := charges || charges_of(kept, coalesce(sent.cost, 0) - coalesce(kept.cost, 0));
        END IF;
    END LOOP;

    IF new_events <> '[]' THEN
        FOR item IN SELECT jsonb_array_elements(new_events) LOOP
            INSERT INTO event (at, node, kind, detail, fingerprint) VALUES (
                (item ->> 0)::timestamptz, node_name, item ->> 1, item ->> 2,
                sha256(convert_to(run_id || item::text, 'UTF8'))
            ) ON CONFLICT DO NOTHING;
            IF FOUND AND item ->> 3 IS NOT NULL THEN
                INSERT INTO event_tag VALUES (currval('event_id_seq'), (item ->> 3)::bytea);
            END IF;
        END LOOP;
    END IF;
    IF cardinality(charges) > 0 THEN
        PERFORM add_spend(charges);
    END IF;
END $$;

-- As in 0001_initial.sql, with `cost_source`.
CREATE OR REPLACE FUNCTION end_run(run_id bigint, unless_renewed_after timestamptz DEFAULT 'infinity')
RETURNS integer LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
DECLARE
    -- gateway/audit/seal/judging.py accepts exactly this change to a row, and no other, without the writer's tag.
    reason CONSTANT text := 'The gateway stopped before the request ended';
    ended request;
    charges spend[] := '{}';
    interrupted integer := 0;
BEGIN
    PERFORM share_log_lock(), pg_advisory_xact_lock(run_id);
    DELETE FROM run WHERE id = run_id AND renewed_at <= unless_renewed_after;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    FOR ended IN
        UPDATE request SET
            outcome = 'interrupted', error = reason, ended_in = pg_current_xact_id(),
            cost = (SELECT sum(attempt.cost) FROM attempt WHERE attempt.request = seq),
            cost_source = (
                SELECT attempt.cost_source FROM attempt WHERE attempt.request = seq AND attempt.cost IS NOT NULL
                ORDER BY number DESC LIMIT 1
            ),
            (upstream, upstream_model) = (
                SELECT attempt.upstream, attempt.upstream_model FROM attempt WHERE attempt.request = seq
                ORDER BY number DESC LIMIT 1
            ),
            (prompt_tokens, usage_estimated) = (
                SELECT attempt.prompt_tokens, true FROM attempt
                WHERE attempt.request = seq AND attempt.prompt_tokens IS NOT NULL ORDER BY number DESC LIMIT 1
            )
        WHERE run = run_id AND outcome = 'running'
        RETURNING *
    LOOP
        interrupted := interrupted + 1;
        UPDATE attempt SET outcome = 'interrupted', error = reason WHERE request = ended.seq AND outcome = 'running';
        IF ended.cost <> 0 THEN
            charges := charges || charges_of(ended, ended.cost);
        END IF;
    END LOOP;
    PERFORM add_spend(charges);
    RETURN interrupted;
END $$;

-- What `spend` has for a request without a row. Its gateway may yet write its end, which is then charged the rest.
ALTER TABLE unrecorded_charge ADD cost double precision;

-- Releases what a request holds. Returns what `spend` must be charged, which is nothing unless it has no row.
CREATE OR REPLACE FUNCTION settle_request(run_id bigint, ended settlement) RETURNS spend[] LANGUAGE plpgsql AS $$
DECLARE
    released holding;
    logged_outcome text;
BEGIN
    FOR released IN DELETE FROM holding WHERE request_id = ended.request_id RETURNING * LOOP
        IF released.tokens IS NOT NULL AND ended.tokens > 0 THEN
            PERFORM add_to_minute(released.owner, released.name, released.user_digest, 'tokens', ended.tokens);
        END IF;
    END LOOP;
    IF ended.cost = 0 THEN
        RETURN '{}';
    END IF;
    SELECT outcome INTO logged_outcome FROM request WHERE id = ended.request_id;
    IF logged_outcome IN ('running', 'interrupted') THEN
        INSERT INTO holding
        SELECT ended.request_id, owner, name, user_digest, run_id, false, NULL, ended.cost, ended.day
        FROM jsonb_populate_recordset(NULL::demand, ended.accounts);
    ELSIF logged_outcome IS NULL THEN  -- its row has gone, or it was sent without one, as `on_failure: serve` allows
        INSERT INTO unrecorded_charge (request_id, cost) VALUES (ended.request_id, ended.cost) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN ARRAY(
                SELECT (owner, name, user_digest, ended.day, ended.cost)::spend
                FROM jsonb_populate_recordset(NULL::demand, ended.accounts)
            );
        END IF;
    END IF;
    RETURN '{}';
END $$;

-- The conversation of a new request, by the rules in gateway/audit/conversation.py.
CREATE OR REPLACE FUNCTION conversation_of(sent request, item jsonb, message_ids bigint[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    named CONSTANT text := item #>> '{conversation,0}';
    qualified CONSTANT text := item #>> '{conversation,1}';
    is_own boolean;  -- null where nobody has the name
    turn jsonb;
    history bigint[];
    continued text;
    equally_likely integer;
BEGIN
    IF named IS NOT NULL THEN
        SELECT (key_name, end_user) IS NOT DISTINCT FROM (sent.key_name, sent.end_user) INTO is_own FROM request
        WHERE conversation_id = named OR id = named LIMIT 1;
        RETURN CASE
            WHEN coalesce(is_own, NOT EXISTS (SELECT FROM request WHERE conversation_id = qualified)) THEN named
            ELSE qualified
        END;
    END IF;
    FOR turn IN SELECT jsonb_array_elements(item -> 'earlier_turns') LOOP
        history := message_ids[:(turn -> 0)::integer];
        SELECT min(conversation_id), count(DISTINCT conversation_id) INTO continued, equally_likely FROM (
            SELECT
                conversation_id, pieces[first_message:last_message] = history AS has_same_history,
                (
                    SELECT turn ->> 1 <> '' AND strpos(replace(replace(json, E'\\n', ''), ' ', ''), turn ->> 1) > 0
                    FROM reply WHERE reply.request = seq
                ) IS TRUE AS is_quoted
            FROM request JOIN body ON body.request = seq
            WHERE last_piece = coalesce(
                    (SELECT id FROM piece WHERE sha256 = decode(turn ->> 2, 'hex')), history[cardinality(history)]
                )
                AND (key_name, end_user) IS NOT DISTINCT FROM (sent.key_name, sent.end_user)
            ORDER BY seq DESC LIMIT 20
        ) AS candidates
        WHERE is_quoted OR has_same_history AND (turn -> 3)::boolean
        GROUP BY is_quoted, has_same_history ORDER BY is_quoted DESC, has_same_history DESC LIMIT 1;
        IF equally_likely = 1 THEN
            RETURN continued;
        END IF;
    END LOOP;
    RETURN CASE WHEN item ? 'earlier_turns' THEN sent.id END;
END $$;

-- Budgets for a week, which can begin in the month before. 0002_sharing.sql explains these functions.
ALTER TYPE demand ADD ATTRIBUTE week_budget double precision;
ALTER TYPE tally ADD ATTRIBUTE spent_this_week double precision;
ALTER TYPE standing ADD ATTRIBUTE spent_this_week double precision;

CREATE OR REPLACE FUNCTION tally_of(asked demand, asker text) RETURNS tally LANGUAGE plpgsql STABLE AS $$
DECLARE
    today CONSTANT date := (clock_timestamp() AT TIME ZONE 'UTC')::date;
    first_day CONSTANT date := today - (extract(day FROM today)::integer - 1);
    monday CONSTANT date := today - (extract(isodow FROM today)::integer - 1);
    counts tally;
BEGIN
    SELECT
        active, reserved_tokens, ended_tokens, reserved_cost,
        written_today + unwritten_today, written_this_month + unwritten_this_month, written_this_week + unwritten_this_week
    INTO counts
    FROM (
        SELECT
            count(*) FILTER (WHERE is_active AND NOT has_ended) AS active,
            coalesce(sum(tokens) FILTER (WHERE NOT has_ended), 0) AS reserved_tokens,
            coalesce(sum(used_tokens) FILTER (WHERE has_ended AND tokens IS NOT NULL), 0) AS ended_tokens,
            coalesce(sum(uncharged) FILTER (WHERE NOT has_ended AND settled_for IS NULL AND request_id <> asker), 0)
                AS reserved_cost,
            coalesce(sum(uncharged) FILTER (WHERE NOT has_ended AND settled_for = today), 0) AS unwritten_today,
            coalesce(sum(uncharged) FILTER (WHERE NOT has_ended AND settled_for >= monday), 0) AS unwritten_this_week,
            coalesce(sum(uncharged) FILTER (WHERE NOT has_ended AND settled_for >= first_day), 0) AS unwritten_this_month
        FROM (
            SELECT
                request_id, is_active, tokens, settled_for,
                -- A frozen gateway's `interrupted` request may still be running.
                coalesce(logged.outcome NOT IN ('running', 'interrupted'), settled_for IS NOT NULL) AS has_ended,
                coalesce(logged.prompt_tokens, 0)::numeric + coalesce(logged.completion_tokens, 0) AS used_tokens,
                greatest(holding.cost - coalesce(logged.cost, 0), 0) AS uncharged
            FROM holding LEFT JOIN LATERAL (SELECT * FROM request WHERE id = request_id LIMIT 1) AS logged ON true
            WHERE (owner, name, user_digest) = (asked.owner, asked.name, asked.user_digest)
        ) AS holdings
    ) AS held, (
        SELECT
            greatest(coalesce(sum(cost) FILTER (WHERE day = today), 0), 0) AS written_today,
            greatest(coalesce(sum(cost) FILTER (WHERE day >= monday), 0), 0) AS written_this_week,
            greatest(coalesce(sum(cost) FILTER (WHERE day >= first_day), 0), 0) AS written_this_month
        FROM (
            SELECT day, cost FROM spend
            WHERE (owner, name, user_digest) = (asked.owner, asked.name, asked.user_digest)
                AND day >= least(first_day, monday)
            UNION ALL  -- its earlier attempts, which the demand has as `billed`
            SELECT (started_at AT TIME ZONE 'UTC')::date, -cost FROM request WHERE id = asker AND asked.billed > 0
        ) AS charges
    ) AS spent;
    RETURN counts;
END $$;

CREATE OR REPLACE FUNCTION standing_of(asked demand, held tally, moment timestamptz) RETURNS standing LANGUAGE plpgsql STABLE AS $$
DECLARE
    requests minute_count := (0, 0, 0);
    tokens minute_count := (0, 0, 0);
BEGIN
    IF asked.requests_per_minute IS NOT NULL THEN
        requests := count_minute(asked, 'requests', asked.requests_per_minute, moment);
    END IF;
    IF asked.tokens_per_minute IS NOT NULL THEN
        tokens := count_minute(asked, 'tokens', asked.tokens_per_minute - held.ended_tokens, moment);
        IF held.ended_tokens > 0 THEN  -- their minute begins when they are settled, in a moment
            tokens.used := tokens.used + held.ended_tokens;
            tokens.empties_in := 60;
            tokens.frees_in := CASE WHEN held.ended_tokens >= asked.tokens_per_minute THEN 60 ELSE tokens.frees_in END;
        END IF;
    END IF;
    RETURN (
        held.active, requests, tokens, held.reserved_tokens, held.spent_today, held.spent_this_month, held.reserved_cost,
        held.spent_this_week
    )::standing;
END $$;

CREATE OR REPLACE FUNCTION is_exceeded(asked demand, counts standing) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN (
    asked.is_start AND ((counts.requests).used >= asked.requests_per_minute OR counts.active >= asked.max_concurrency)
    OR asked.tokens IS NOT NULL AND (counts.tokens).used + counts.reserved_tokens >= asked.tokens_per_minute
    OR asked.cost IS NOT NULL AND (
        counts.spent_this_month + (asked.billed + counts.reserved_cost) >= asked.month_budget
        OR counts.spent_this_week + (asked.billed + counts.reserved_cost) >= asked.week_budget
        OR counts.spent_today + (asked.billed + counts.reserved_cost) >= asked.day_budget
    )
) IS TRUE;

CREATE OR REPLACE FUNCTION reach_thresholds(settlements settlement[], percents integer[]) RETURNS threshold[]
LANGUAGE plpgsql AS $$
DECLARE
    today CONSTANT date := (clock_timestamp() AT TIME ZONE 'UTC')::date;
    charged record;
    asked demand;
    counts tally;
    share threshold;
    reached threshold[] := '{}';
BEGIN
    FOR charged IN
        SELECT (array_agg(request_id ORDER BY ordinality))[1] AS request_id, account
        FROM unnest(settlements) WITH ORDINALITY, jsonb_array_elements(accounts) AS account GROUP BY account
    LOOP
        asked := jsonb_populate_record(NULL::demand, charged.account);
        CONTINUE WHEN coalesce(asked.day_budget, asked.week_budget, asked.month_budget) IS NULL;
        counts := tally_of(asked, '');
        FOR share IN
            SELECT asked.owner, asked.name, asked.user_digest, period, first_day, percent, budget, charged.request_id
            FROM unnest(percents) AS percent, (VALUES
                ('day', today, asked.day_budget, counts.spent_today),
                ('week', today - (extract(isodow FROM today)::integer - 1), asked.week_budget, counts.spent_this_week),
                ('month', today - (extract(day FROM today)::integer - 1), asked.month_budget, counts.spent_this_month)
            ) AS periods (period, first_day, budget, spent)
            WHERE budget > 0 AND spent >= budget * percent / 100 ORDER BY period, percent
        LOOP
            INSERT INTO threshold SELECT (share).* ON CONFLICT DO NOTHING;
            reached := reached || ARRAY(
                SELECT threshold FROM threshold
                WHERE (owner, name, user_digest, period, first_day, percent, budget, request_id) = (
                    share.owner, share.name, share.user_digest, share.period, share.first_day, share.percent,
                    share.budget, share.request_id
                )
            );
        END LOOP;
    END LOOP;
    RETURN reached;
END $$;

-- With a user's spend of a day goes what was announced about the periods that had begun by then.
CREATE OR REPLACE FUNCTION forget_thresholds() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM threshold WHERE (owner, name, user_digest) = (OLD.owner, OLD.name, OLD.user_digest)
        AND first_day <= OLD.day;
    RETURN NULL;
END $$;

-- The search index hashes differently from here on. A gateway builds it again.
TRUNCATE search_segment, search_shelf, search_slot, search_piece, search_use, search_unsettled;
