-- The search index, as in SQLite: ../0005_search.sql says what each table holds.

CREATE TABLE search_segment (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    first_request bigint NOT NULL,
    last_request bigint NOT NULL,
    state text NOT NULL,
    claimed_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE search_shelf (
    segment bigint NOT NULL,
    number integer NOT NULL,
    bits bytea NOT NULL,
    PRIMARY KEY (segment, number)
);
-- Not compressed, so that one row is read without the rest; and never sampled, since `erase` would not reach that.
ALTER TABLE search_shelf ALTER bits SET STORAGE EXTERNAL, ALTER bits SET STATISTICS 0;

CREATE TABLE search_slot (
    segment bigint NOT NULL,
    number integer NOT NULL,
    reach bigint NOT NULL,
    requests bigint[] NOT NULL,
    reach_back bigint NOT NULL,
    PRIMARY KEY (segment, number)
);

CREATE TABLE search_piece (
    piece bigint NOT NULL,
    segment bigint NOT NULL,
    slot integer NOT NULL
);
CREATE INDEX search_piece_piece ON search_piece (piece);
CREATE INDEX search_piece_slot ON search_piece (segment, slot);

CREATE TABLE search_use (
    piece bigint NOT NULL,
    segment bigint NOT NULL,
    requests bigint[] NOT NULL
);
CREATE INDEX search_use_piece ON search_use (piece);
CREATE INDEX search_use_segment ON search_use (segment);

CREATE TABLE search_unsettled (request bigint PRIMARY KEY);

CREATE FUNCTION make_segments_stale(requests bigint[]) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    UPDATE search_segment SET state = 'stale'
    WHERE state = 'building' AND cardinality(requests) > 0
        OR state = 'whole' AND EXISTS (SELECT FROM unnest(requests) seq WHERE seq BETWEEN first_request AND last_request);
END;

CREATE FUNCTION search_bodies_deleted() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM make_segments_stale(ARRAY(SELECT request FROM deleted));
    RETURN NULL;
END $$;
CREATE TRIGGER search_bodies_deleted AFTER DELETE ON body REFERENCING OLD TABLE AS deleted
FOR EACH STATEMENT EXECUTE FUNCTION search_bodies_deleted();

CREATE FUNCTION search_requests_deleted() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM make_segments_stale(ARRAY(SELECT seq FROM deleted));
    RETURN NULL;
END $$;
CREATE TRIGGER search_requests_deleted AFTER DELETE ON request REFERENCING OLD TABLE AS deleted
FOR EACH STATEMENT EXECUTE FUNCTION search_requests_deleted();

CREATE FUNCTION search_end_corrected() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO search_unsettled SELECT new.seq FROM search_segment WHERE new.seq BETWEEN first_request AND last_request
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER search_end_corrected AFTER UPDATE OF error ON request
FOR EACH ROW WHEN (old.outcome <> 'running') EXECUTE FUNCTION search_end_corrected();

-- The tables grow and shrink faster than their statistics follow.
CREATE FUNCTION search_segment_deleted() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off AS $$
BEGIN
    DELETE FROM search_use WHERE segment = old.id;
    INSERT INTO search_piece SELECT DISTINCT piece, 0, 0 FROM search_piece AS home
    WHERE segment = old.id AND (SELECT true FROM search_use WHERE piece = home.piece LIMIT 1);
    DELETE FROM search_piece WHERE segment = old.id;
    DELETE FROM search_piece AS home
    WHERE segment = 0 AND (SELECT true FROM search_use WHERE piece = home.piece LIMIT 1) IS NULL;
    DELETE FROM search_slot WHERE segment = old.id;
    DELETE FROM search_shelf WHERE segment = old.id;
    DELETE FROM search_unsettled WHERE request BETWEEN old.first_request AND old.last_request;
    RETURN NULL;
END $$;
CREATE TRIGGER search_segment_deleted AFTER DELETE ON search_segment
FOR EACH ROW EXECUTE FUNCTION search_segment_deleted();

-- Whoever adds or deletes a segment holds this.
CREATE FUNCTION take_index_lock() RETURNS void LANGUAGE sql RETURN pg_advisory_xact_lock(1280068935, 16);

-- `messages` in two halves, so that a query can read a message once, however many requests repeat it.

CREATE VIEW distinct_messages AS
SELECT
    id AS message_id,
    CASE WHEN starts_with(json, '"') THEN 'user' ELSE without_nul(json::json) ->> 'role' END AS role,
    message_text(without_nul(json::json)) AS text
FROM piece;

CREATE VIEW request_messages AS
SELECT request.id AS request_id, item.place - 1 AS position, item.id AS message_id
FROM request
JOIN body ON body.request = request.seq
CROSS JOIN unnest(body.pieces[body.first_message:body.last_message]) WITH ORDINALITY item (id, place);
