-- The seal, as in SQLite: ../0006_seal.sql says what each table holds.

CREATE TABLE seal (
    state text NOT NULL,
    mac bytea NOT NULL
);

CREATE TABLE seal_link (
    number bigint PRIMARY KEY,
    kind text NOT NULL,
    target bigint NOT NULL,
    name text NOT NULL,
    version bigint NOT NULL,
    digest bytea NOT NULL,
    mac bytea NOT NULL
);
CREATE INDEX seal_link_request ON seal_link (target) WHERE kind <> 'event';
CREATE INDEX seal_link_event ON seal_link (target) WHERE kind = 'event';
CREATE INDEX seal_link_event_digest ON seal_link (digest) WHERE kind = 'event';

CREATE TABLE request_proof (
    request bigint PRIMARY KEY,
    sender_salt bytea,
    content_salt bytea,
    sender bytea NOT NULL,
    content bytea NOT NULL,
    version bigint NOT NULL,
    tag bytea
);
CREATE INDEX request_proof_waiting ON request_proof (request) WHERE tag IS NOT NULL;
-- The planner's statistics are samples of the values, which `erase` would not reach.
ALTER TABLE request_proof ALTER sender_salt SET STATISTICS 0, ALTER content_salt SET STATISTICS 0;

CREATE TABLE event_tag (
    event bigint PRIMARY KEY,
    tag bytea NOT NULL
);

-- Whoever adds to the chain holds this. Whoever also takes the log's lock takes that one first.
CREATE FUNCTION take_seal_lock() RETURNS void LANGUAGE sql RETURN pg_advisory_xact_lock(1280068935, 22);

-- As `put_managed_key`, with an event whose time and tag its author has chosen.
CREATE FUNCTION put_managed_key(
    changed managed_key, node_name text, event_detail text, event_at timestamptz, event_tag bytea
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    revision CONSTANT bigint := put_managed_key(changed, node_name, event_detail);
BEGIN
    IF revision IS NOT NULL THEN
        UPDATE event SET at = event_at WHERE id = currval('event_id_seq');
        INSERT INTO event_tag VALUES (currval('event_id_seq'), event_tag);
    END IF;
    RETURN revision;
END $$;
