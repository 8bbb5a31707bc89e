-- The search index. It holds nothing but what can be made again from the log; gateway/audit/search/ keeps it.

-- A stretch of requests that were indexed together. Only a 'whole' one is relied on.
CREATE TABLE search_segment (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    first_request INTEGER NOT NULL,
    last_request INTEGER NOT NULL,
    state TEXT NOT NULL,  -- 'building', 'whole' or 'stale'
    claimed_at TEXT NOT NULL
);
CREATE INDEX search_segment_last_request ON search_segment (last_request);
CREATE INDEX search_segment_building ON search_segment (state) WHERE state = 'building';

-- Some rows of a segment's Bloom filters, of which each slot has one.
CREATE TABLE search_shelf (
    segment INTEGER NOT NULL,
    number INTEGER NOT NULL,
    bits BLOB NOT NULL,
    PRIMARY KEY (segment, number)
);

CREATE TABLE search_slot (
    segment INTEGER NOT NULL,
    number INTEGER NOT NULL,
    reach INTEGER NOT NULL,       -- no later request in any segment has text that is in this slot
    requests TEXT NOT NULL,       -- those whose reply, errors, ids or other fields have text in it: [1, 2]
    reach_back INTEGER NOT NULL,  -- as `reach`, for earlier requests
    PRIMARY KEY (segment, number)
);

-- The slots that have a piece's text. Segment 0 stands for none: the piece is homeless, and every search reads it.
CREATE TABLE search_piece (
    piece INTEGER NOT NULL,
    segment INTEGER NOT NULL,
    slot INTEGER NOT NULL,
    PRIMARY KEY (piece, segment, slot)
) WITHOUT ROWID;
CREATE INDEX search_piece_slot ON search_piece (segment, slot);

-- The requests of a segment that hold a piece, counted from its `first_request`: [0, 7]
CREATE TABLE search_use (
    piece INTEGER NOT NULL,
    segment INTEGER NOT NULL,
    requests TEXT NOT NULL,
    PRIMARY KEY (piece, segment)
) WITHOUT ROWID;
CREATE INDEX search_use_segment ON search_use (segment);

-- Requests that ran while they were indexed, or whose end was corrected later. Every search reads them.
CREATE TABLE search_unsettled (request INTEGER PRIMARY KEY);

-- Triggers, so that the index also stays true beside an older gateway that is still draining. A piece's id is used
-- again only after every body that held it has gone, and so has made its segment stale.

CREATE TRIGGER search_body_deleted AFTER DELETE ON body
BEGIN
    UPDATE search_segment SET state = 'stale' WHERE state = 'building';
    UPDATE search_segment SET state = 'stale' WHERE first_request <= old.request AND state = 'whole'
        AND id = (SELECT id FROM search_segment WHERE last_request >= old.request ORDER BY last_request LIMIT 1);
END;

CREATE TRIGGER search_request_deleted AFTER DELETE ON request
BEGIN
    UPDATE search_segment SET state = 'stale' WHERE state = 'building';
    UPDATE search_segment SET state = 'stale' WHERE first_request <= old.seq AND state = 'whole'
        AND id = (SELECT id FROM search_segment WHERE last_request >= old.seq ORDER BY last_request LIMIT 1);
END;

CREATE TRIGGER search_end_corrected AFTER UPDATE OF error ON request WHEN old.outcome != 'running'
BEGIN
    INSERT OR IGNORE INTO search_unsettled
    SELECT new.seq FROM search_segment WHERE last_request >= new.seq AND first_request <= new.seq;
END;

CREATE TRIGGER search_segment_deleted AFTER DELETE ON search_segment
BEGIN
    DELETE FROM search_use WHERE segment = old.id;
    INSERT OR IGNORE INTO search_piece SELECT piece, 0, 0 FROM search_piece AS home
    WHERE segment = old.id AND EXISTS (SELECT 1 FROM search_use WHERE piece = home.piece);
    DELETE FROM search_piece WHERE segment = old.id;
    DELETE FROM search_piece
    WHERE segment = 0 AND NOT EXISTS (SELECT 1 FROM search_use WHERE piece = search_piece.piece);
    DELETE FROM search_slot WHERE segment = old.id;
    DELETE FROM search_shelf WHERE segment = old.id;
    DELETE FROM search_unsettled WHERE request BETWEEN old.first_request AND old.last_request;
END;

-- `messages` in two halves, so that a query can read a message once, however many requests repeat it.

CREATE VIEW distinct_messages AS
SELECT
    id AS message_id,
    CASE substr(stored, 1, 1) WHEN '"' THEN 'user' ELSE json_extract(stored, '$.role') END AS role,
    CASE
        WHEN substr(stored, 1, 1) = '"' THEN json_extract(readable, '$')
        WHEN json_type(stored, '$.content') = 'array' THEN (
            SELECT group_concat(json_extract(part.value, '$.text'), char(10))
            FROM json_each(readable, '$.content') AS part
            WHERE part.type = 'object'
        )
        ELSE json_extract(readable, '$.content')
    END AS text
FROM (SELECT id, json AS stored, replace(replace(json, '\\', '\u005c'), '\u0000', '\u2400') AS readable FROM piece);

CREATE VIEW request_messages AS
SELECT request.id AS request_id, item.key AS position, item.value AS message_id
FROM request JOIN body ON body.request = request.seq CROSS JOIN json_each(body.messages) AS item;
