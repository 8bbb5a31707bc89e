-- What gateways share while they run: limits, slots, cancellations, sign-ins and managed keys. All of it is private.
--
-- Limits and slots are committed without waiting for the disk. After a crash, each gateway says again what it holds.

-- Channels. gateway/audit/postgres/channel.py has the contract.

-- Unlogged, so that after a crash or a promotion no gateway can go on without reclaiming.
CREATE UNLOGGED TABLE channel (
    run bigint REFERENCES run ON DELETE CASCADE,
    topic text,
    epoch bigint NOT NULL,
    PRIMARY KEY (run, topic)
);

-- Refuses a statement whose gateway has to reclaim first, and one that was given up on and arrives after its successor.
CREATE FUNCTION enter_channel(run_id bigint, topic_name text, own_epoch bigint, is_reclaim boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true) FROM run WHERE id = run_id FOR KEY SHARE;
    IF FOUND AND is_reclaim THEN
        INSERT INTO channel VALUES (run_id, topic_name, own_epoch)
        ON CONFLICT (run, topic) DO UPDATE SET epoch = own_epoch WHERE channel.epoch < own_epoch;
    ELSIF FOUND THEN
        PERFORM FROM channel WHERE run = run_id AND topic = topic_name AND epoch = own_epoch FOR UPDATE;
    END IF;
    IF NOT FOUND THEN
        RAISE 'The lease was lost' USING ERRCODE = 'GW001';
    END IF;
END $$;

-- Limits

-- What one request holds of one account. It is always read together with the request's row: the commit that ends the
-- request and charges `spend` is thereby also the one that releases it.
CREATE TABLE holding (
    request_id text COLLATE "C",
    owner text,
    name text,
    user_digest text,
    run bigint NOT NULL REFERENCES run ON DELETE CASCADE,
    is_active boolean NOT NULL,
    tokens numeric,
    cost double precision NOT NULL,  -- of the whole request, with what `spend` has been charged for it already
    settled_for date,                -- set where the request is over, at that cost, but its end is not yet written
    PRIMARY KEY (request_id, owner, name, user_digest)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
CREATE INDEX holding_account ON holding (owner, name, user_digest);
CREATE INDEX holding_run ON holding (run);

-- Requests and tokens that count for a minute each. With the running total, a sum takes two rows however many there are.
CREATE TABLE minute_entry (
    owner text,
    name text,
    user_digest text,
    unit text,  -- 'requests' or 'tokens'
    ends_at timestamptz,
    amount numeric NOT NULL,
    total numeric NOT NULL,
    PRIMARY KEY (owner, name, user_digest, unit, ends_at)
);

-- The shares of a budget that have been announced.
CREATE TABLE threshold (
    owner text,
    name text,
    user_digest text,
    period text,
    first_day date,
    percent integer,
    budget double precision,
    request_id text NOT NULL,  -- which reached it, so that its settling can be sent again
    PRIMARY KEY (owner, name, user_digest, period, first_day, percent, budget)
);

-- Requests without a row whose cost has been added to `spend`, so that it is added once.
CREATE TABLE unrecorded_charge (
    request_id text PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now()
);

ALTER TABLE holding ALTER user_digest SET STATISTICS 0;
ALTER TABLE minute_entry ALTER user_digest SET STATISTICS 0;
ALTER TABLE threshold ALTER user_digest SET STATISTICS 0;

-- These two follow `Demand` with its `Quota`, and `Standing`, in gateway/access/ledger.py.
CREATE TYPE demand AS (
    owner text, name text, user_digest text,
    max_concurrency numeric, requests_per_minute numeric, tokens_per_minute numeric,
    day_budget double precision, month_budget double precision,
    is_start boolean, tokens numeric, cost double precision, billed double precision
);
CREATE TYPE minute_count AS (used numeric, frees_in double precision, empties_in double precision);
CREATE TYPE standing AS (
    active bigint, requests minute_count, tokens minute_count, reserved_tokens numeric,
    spent_today double precision, spent_this_month double precision, reserved_cost double precision
);

CREATE FUNCTION count_minute(asked demand, of_unit text, allowed numeric, moment timestamptz) RETURNS minute_count
LANGUAGE plpgsql STABLE AS $$
DECLARE
    newest minute_entry;
    counted minute_count := (0, 0, 0);
BEGIN
    SELECT * INTO newest FROM minute_entry
    WHERE (owner, name, user_digest, unit) = (asked.owner, asked.name, asked.user_digest, of_unit) AND ends_at > moment
    ORDER BY ends_at DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN counted;
    END IF;
    counted.empties_in := least(extract(epoch FROM newest.ends_at - moment), 60);
    SELECT newest.total - total + amount INTO counted.used FROM minute_entry
    WHERE (owner, name, user_digest, unit) = (asked.owner, asked.name, asked.user_digest, of_unit) AND ends_at > moment
    ORDER BY ends_at LIMIT 1;
    IF counted.used >= allowed THEN
        SELECT least(extract(epoch FROM ends_at - moment), 60) INTO counted.frees_in FROM minute_entry
        WHERE (owner, name, user_digest, unit) = (asked.owner, asked.name, asked.user_digest, of_unit)
            AND ends_at > moment AND newest.total - total < allowed
        ORDER BY ends_at LIMIT 1;
    END IF;
    RETURN counted;
END $$;

CREATE FUNCTION add_to_minute(of_owner text, of_name text, of_user text, of_unit text, more numeric) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    newest minute_entry;
BEGIN
    SELECT * INTO newest FROM minute_entry WHERE (owner, name, user_digest, unit) = (of_owner, of_name, of_user, of_unit)
    ORDER BY ends_at DESC LIMIT 1;
    INSERT INTO minute_entry VALUES (
        of_owner, of_name, of_user, of_unit,
        greatest(clock_timestamp() + interval '60 seconds', newest.ends_at + interval '1 microsecond'),
        more, coalesce(newest.total, 0) + more
    );
END $$;

-- The part of a standing that takes a look at each of the account's running requests.
CREATE TYPE tally AS (
    active bigint, reserved_tokens numeric, ended_tokens numeric,
    reserved_cost double precision, spent_today double precision, spent_this_month double precision
);

-- Without the cost of the request that asks. It is STABLE, so that it reads holdings, requests and `spend` in one
-- snapshot: a cost is in exactly one of them.
CREATE FUNCTION tally_of(asked demand, asker text) RETURNS tally LANGUAGE plpgsql STABLE AS $$
DECLARE
    today CONSTANT date := (clock_timestamp() AT TIME ZONE 'UTC')::date;
    first_day CONSTANT date := today - (extract(day FROM today)::integer - 1);
    counts tally;
BEGIN
    SELECT
        active, reserved_tokens, ended_tokens, reserved_cost,
        written_today + unwritten_today, written_this_month + unwritten_this_month
    INTO counts
    FROM (
        SELECT
            count(*) FILTER (WHERE is_active AND NOT has_ended) AS active,
            coalesce(sum(tokens) FILTER (WHERE NOT has_ended), 0) AS reserved_tokens,
            coalesce(sum(used_tokens) FILTER (WHERE has_ended AND tokens IS NOT NULL), 0) AS ended_tokens,
            coalesce(sum(uncharged) FILTER (WHERE NOT has_ended AND settled_for IS NULL AND request_id <> asker), 0)
                AS reserved_cost,
            coalesce(sum(uncharged) FILTER (WHERE NOT has_ended AND settled_for = today), 0) AS unwritten_today,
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
            greatest(coalesce(sum(cost) FILTER (WHERE day >= first_day), 0), 0) AS written_this_month
        FROM (
            SELECT day, cost FROM spend
            WHERE (owner, name, user_digest) = (asked.owner, asked.name, asked.user_digest) AND day >= first_day
            UNION ALL  -- its earlier attempts, which the demand has as `billed`
            SELECT (started_at AT TIME ZONE 'UTC')::date, -cost FROM request WHERE id = asker AND asked.billed > 0
        ) AS charges
    ) AS spent;
    RETURN counts;
END $$;

CREATE FUNCTION standing_of(asked demand, held tally, moment timestamptz) RETURNS standing LANGUAGE plpgsql STABLE AS $$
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
        held.active, requests, tokens, held.reserved_tokens, held.spent_today, held.spent_this_month, held.reserved_cost
    )::standing;
END $$;

-- `exceeded` in gateway/access/ledger.py, with the sums in the same order, so that both round alike.
CREATE FUNCTION is_exceeded(asked demand, counts standing) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN (
    asked.is_start AND ((counts.requests).used >= asked.requests_per_minute OR counts.active >= asked.max_concurrency)
    OR asked.tokens IS NOT NULL AND (counts.tokens).used + counts.reserved_tokens >= asked.tokens_per_minute
    OR asked.cost IS NOT NULL AND (
        counts.spent_this_month + (asked.billed + counts.reserved_cost) >= asked.month_budget
        OR counts.spent_today + (asked.billed + counts.reserved_cost) >= asked.day_budget
    )
) IS TRUE;

-- Returns the account's tally with the demand in it, provided that the request had reserved no cost before.
CREATE FUNCTION grant_demand(run_id bigint, asker text, asked demand, held tally) RETURNS tally LANGUAGE plpgsql AS $$
DECLARE
    counted_tokens CONSTANT numeric := CASE WHEN asked.tokens_per_minute IS NOT NULL THEN asked.tokens END;
BEGIN
    IF NOT asked.is_start AND asked.tokens IS NULL AND asked.cost IS NULL THEN
        RETURN held;
    END IF;
    INSERT INTO holding VALUES (
        asker, asked.owner, asked.name, asked.user_digest, run_id, asked.is_start, counted_tokens, coalesce(asked.cost, 0)
    )
    ON CONFLICT (request_id, owner, name, user_digest) DO UPDATE SET
        is_active = holding.is_active OR excluded.is_active,
        tokens = coalesce(excluded.tokens, holding.tokens),
        cost = coalesce(asked.cost, holding.cost);
    IF asked.is_start AND asked.requests_per_minute IS NOT NULL THEN
        PERFORM add_to_minute(asked.owner, asked.name, asked.user_digest, 'requests', 1);
    END IF;
    held.active := held.active + asked.is_start::integer;
    held.reserved_tokens := held.reserved_tokens + coalesce(counted_tokens, 0);
    held.reserved_cost := held.reserved_cost + coalesce(asked.cost, 0);
    RETURN held;
END $$;

-- Grants each take all its demands or none, and returns the standings that each was shown.
-- An account is tallied once for all the takes. Otherwise a burst would cost the square of its size.
CREATE FUNCTION decide_takes(run_id bigint, takes jsonb) RETURNS json[] LANGUAGE plpgsql AS $$
DECLARE
    take record;
    asked demand;
    account text;
    accounts text[] := '{}';
    tallies tally[] := '{}';  -- in the places of `accounts`
    place integer;
    places integer[];         -- of this take's accounts
    counts standing;
    standings standing[];
    is_refused boolean;
    shown json[] := '{}';
BEGIN
    FOR take IN SELECT * FROM jsonb_to_recordset(takes) AS (request_id text, has_cost boolean, demands demand[]) LOOP
        places := '{}';
        standings := '{}';
        is_refused := false;
        FOREACH asked IN ARRAY take.demands LOOP
            account := asked.owner || ' ' || asked.user_digest || ' ' || asked.name;
            place := coalesce(array_position(accounts, account), cardinality(accounts) + 1);
            accounts[place] := account;
            places := places || place;
            IF take.has_cost OR tallies[place] IS NULL THEN
                tallies[place] := tally_of(asked, take.request_id);
            END IF;
            counts := standing_of(asked, tallies[place], clock_timestamp());
            standings := standings || counts;
            is_refused := is_refused OR is_exceeded(asked, counts);
        END LOOP;
        FOR number IN 1..cardinality(places) LOOP
            place := places[number];
            IF NOT is_refused THEN
                tallies[place] := grant_demand(run_id, take.request_id, take.demands[number], tallies[place]);
            END IF;
            IF take.has_cost THEN  -- which its tallies leave out, so they are no use to the next take
                tallies[place] := NULL;
            END IF;
        END LOOP;
        shown := shown || to_json(standings);
    END LOOP;
    RETURN shown;
END $$;

CREATE TYPE settlement AS (request_id text, day date, tokens numeric, cost double precision, accounts jsonb);

-- Releases what a request holds. Returns what `spend` must be charged, which is nothing unless it has no row.
CREATE FUNCTION settle_request(run_id bigint, ended settlement) RETURNS spend[] LANGUAGE plpgsql AS $$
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
    ELSIF logged_outcome IS NULL THEN  -- it was sent without a row, as `audit.on_failure: serve` allows
        INSERT INTO unrecorded_charge VALUES (ended.request_id) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN ARRAY(
                SELECT (owner, name, user_digest, ended.day, ended.cost)::spend
                FROM jsonb_populate_recordset(NULL::demand, ended.accounts)
            );
        END IF;
    END IF;
    RETURN '{}';
END $$;

-- The shares of budgets that these settlements are the first to find reached.
CREATE FUNCTION reach_thresholds(settlements settlement[], percents integer[]) RETURNS threshold[]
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
        CONTINUE WHEN asked.day_budget IS NULL AND asked.month_budget IS NULL;
        counts := tally_of(asked, '');
        FOR share IN
            SELECT asked.owner, asked.name, asked.user_digest, period, first_day, percent, budget, charged.request_id
            FROM unnest(percents) AS percent, (VALUES
                ('day', today, asked.day_budget, counts.spent_today),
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

-- One round of a gateway's ledger. gateway/audit/postgres/ledger.py makes the argument.
CREATE FUNCTION update_ledger(run_id bigint, own_epoch bigint, is_reclaim boolean, sent jsonb) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '3s' SET plan_cache_mode = force_generic_plan SET enable_seqscan = off
-- Only a plain index scan marks the entries of deleted rows, which these tables are full of, so as to skip them later.
SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    settlements CONSTANT settlement[] := ARRAY(SELECT jsonb_populate_recordset(NULL::settlement, sent -> 'settlements'));
    ended settlement;
    charges spend[] := '{}';
    reached threshold[] := '{}';
BEGIN
    PERFORM enter_channel(run_id, 'ledger', own_epoch, is_reclaim);
    -- One lock for a key or a team, with all its users.
    PERFORM pg_advisory_xact_lock(1280068936, number)
    FROM (SELECT DISTINCT hashtext(value) AS number FROM jsonb_array_elements_text(sent -> 'owners') ORDER BY 1) AS locks;
    IF is_reclaim THEN
        DELETE FROM holding WHERE run = run_id AND settled_for IS NULL
            AND request_id NOT IN (SELECT request_id FROM unnest(settlements));
        INSERT INTO holding
        SELECT request_id, owner, name, user_digest, run_id, is_active, tokens, cost
        FROM jsonb_populate_recordset(NULL::holding, sent -> 'held');
    END IF;
    FOREACH ended IN ARRAY settlements LOOP
        charges := charges || settle_request(run_id, ended);
    END LOOP;
    IF cardinality(charges) > 0 THEN
        PERFORM add_spend(charges);
    END IF;
    IF cardinality(settlements) > 0 THEN
        reached := reach_thresholds(settlements, translate(sent ->> 'percents', '[]', '{}')::integer[]);
    END IF;
    RETURN json_build_object('standings', decide_takes(run_id, sent -> 'takes'), 'thresholds', reached);
END $$;

-- Slots

-- One gateway's part of one upstream's slots.
CREATE TABLE slot_share (
    upstream text,
    run bigint REFERENCES run ON DELETE CASCADE,
    max_active numeric,
    held integer NOT NULL,
    wanted integer NOT NULL,
    served_at timestamptz NOT NULL DEFAULT '-infinity',
    PRIMARY KEY (upstream, run)
) WITH (fillfactor = 20);

-- Whom the free slots are due to: one each in turn, beginning with the gateway that was served the longest ago.
-- Where the gateways' files disagree, the lowest limit counts.
CREATE FUNCTION slots_due(of_upstream text) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    free integer;
BEGIN
    SELECT least(min(max_active) - sum(held), sum(wanted)) INTO free FROM slot_share
    WHERE upstream = of_upstream AND held + wanted > 0;
    IF coalesce(free, 0) <= 0 THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(
        SELECT run FROM slot_share, generate_series(1, least(wanted, free)) AS turn
        WHERE upstream = of_upstream ORDER BY turn, served_at, run LIMIT free
    );
END $$;

-- A gateway says how many slots it holds, how many requests wait, and how many more would take one if it is free now.
-- Returns how many it is given at each upstream. Gateways whose turn has come are notified.
CREATE FUNCTION update_slots(run_id bigint, own_epoch bigint, is_reclaim boolean, sent jsonb) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '3s' SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    told record;
    given integer;
    grants jsonb := '{}';
BEGIN
    PERFORM enter_channel(run_id, 'slots', own_epoch, is_reclaim);
    FOR told IN
        SELECT * FROM jsonb_to_recordset(sent)
            AS (upstream text, max_active numeric, held integer, waiting integer, asking integer)
        ORDER BY hashtext(upstream)
    LOOP
        PERFORM pg_advisory_xact_lock(1280068937, hashtext(told.upstream));
        INSERT INTO slot_share VALUES (told.upstream, run_id, told.max_active, told.held, told.waiting + told.asking)
        ON CONFLICT (upstream, run) DO UPDATE SET
            max_active = excluded.max_active, held = excluded.held, wanted = excluded.wanted;
        given := 0;
        IF told.waiting + told.asking > 0 THEN
            given := cardinality(array_positions(slots_due(told.upstream), run_id));
            UPDATE slot_share SET
                held = held + given, wanted = greatest(told.waiting - given, 0),
                served_at = CASE WHEN given > 0 THEN clock_timestamp() ELSE served_at END
            WHERE (upstream, run) = (told.upstream, run_id);
        END IF;
        grants := grants || jsonb_build_object(told.upstream, given);
        PERFORM pg_notify('gateway_' || run, 'slots') FROM unnest(slots_due(told.upstream)) AS run;
    END LOOP;
    RETURN grants;
END $$;

CREATE FUNCTION announce_freed_slots() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('gateways', 'slots');
    RETURN NULL;
END $$;
CREATE TRIGGER freed_with_its_run AFTER DELETE ON slot_share FOR EACH ROW EXECUTE FUNCTION announce_freed_slots();

-- Cancelling, and signing in

-- A row, and not only a notification, so that a gateway that was not listening at that moment finds it later.
CREATE TABLE cancellation (
    run bigint REFERENCES run ON DELETE CASCADE,
    request_id text,
    PRIMARY KEY (run, request_id)
);

CREATE TABLE dashboard_session (
    cookie_digest text PRIMARY KEY,
    masked_key bytea NOT NULL,  -- the key's digest, which only the cookie can unmask
    ends_at timestamptz NOT NULL
);

-- Managed keys

-- A revoked key keeps its row, and so its name. JSON is kept as text, because `jsonb` rewrites it.
CREATE TABLE managed_key (
    name text PRIMARY KEY,
    rules text NOT NULL,    -- a JSON object
    secrets text NOT NULL,  -- [[SHA-256, when it ends or null], ...]
    created_at text NOT NULL,
    revoked_at text,
    revision bigint NOT NULL UNIQUE  -- rises in the order of commits, so that a gateway reads only what is new to it
);

-- Stores a key with its event, and returns its new revision. Null, where the key is no longer at `changed.revision`.
CREATE FUNCTION put_managed_key(changed managed_key, node_name text, event_detail text) RETURNS bigint
LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(1280068935, 21);
    IF changed.revision <> coalesce((SELECT revision FROM managed_key WHERE name = changed.name), 0) THEN
        RETURN NULL;
    END IF;
    changed.revision := (SELECT coalesce(max(revision), 0) + 1 FROM managed_key);
    DELETE FROM managed_key WHERE name = changed.name;
    INSERT INTO managed_key SELECT (changed).*;
    INSERT INTO event (at, node, kind, detail) VALUES (now(), node_name, 'key', event_detail);
    RETURN changed.revision;
END $$;

-- Upkeep

-- Deletes what no longer counts. Every gateway calls it now and then.
CREATE FUNCTION sweep_shared() RETURNS void LANGUAGE plpgsql SET lock_timeout = '500ms' SET timezone = 'UTC' AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(1280068935, 20) THEN
        RETURN;
    END IF;
    DELETE FROM minute_entry WHERE ends_at < now();
    DELETE FROM holding WHERE settled_for IS NOT NULL
        AND NOT EXISTS (SELECT FROM request WHERE id = request_id AND outcome IN ('running', 'interrupted'));
    DELETE FROM threshold WHERE first_day < date_trunc(period, now());
    DELETE FROM unrecorded_charge WHERE at < now() - interval '7 days';
    DELETE FROM dashboard_session WHERE ends_at < now();
END $$;

-- Erasure and retention delete a user's spend, and with it goes what was announced about that month.
CREATE FUNCTION forget_thresholds() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM threshold WHERE (owner, name, user_digest) = (OLD.owner, OLD.name, OLD.user_digest)
        AND date_trunc('month', first_day) = date_trunc('month', OLD.day);
    RETURN NULL;
END $$;
CREATE TRIGGER deleted_with_spend AFTER DELETE ON spend FOR EACH ROW EXECUTE FUNCTION forget_thresholds();

-- Erasure takes a user's name off a request, and with it goes that user's last minute. The digest is `user_digest`'s,
-- in gateway/core/account.py. What a running request holds goes with its end.
CREATE FUNCTION forget_user_counts() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    digest CONSTANT text := left(encode(sha256(convert_to(OLD.end_user, 'UTF8')), 'hex'), 24);
BEGIN
    DELETE FROM minute_entry WHERE (owner, name, user_digest) IN (('key', OLD.key_name, digest), ('team', OLD.team, digest));
    DELETE FROM holding WHERE request_id = OLD.id AND user_digest = digest AND settled_for IS NOT NULL;
    RETURN NULL;
END $$;
CREATE TRIGGER erased_with_end_user AFTER UPDATE OF end_user ON request
FOR EACH ROW WHEN (OLD.end_user IS NOT NULL AND NEW.end_user IS NULL) EXECUTE FUNCTION forget_user_counts();
