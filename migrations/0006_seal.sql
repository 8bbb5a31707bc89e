-- The seal. docs/seal.md has the format. These tables stay empty without `audit.seal_key`.

-- One row, which says where the chain begins and ends.
CREATE TABLE seal (
    state TEXT NOT NULL,
    mac BLOB NOT NULL
);

CREATE TABLE seal_link (
    number INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    target INTEGER NOT NULL CHECK (typeof(target) = 'integer'),  -- a request's `seq`, or an event's rowid
    name TEXT NOT NULL,
    version INTEGER NOT NULL,
    digest BLOB NOT NULL,
    mac BLOB NOT NULL
);
CREATE INDEX seal_link_request ON seal_link (target) WHERE kind != 'event';
CREATE INDEX seal_link_event ON seal_link (target) WHERE kind = 'event';
CREATE INDEX seal_link_event_digest ON seal_link (digest) WHERE kind = 'event';

-- Commitments to what can be erased. Without its salt, one confirms no guess.
CREATE TABLE request_proof (
    request INTEGER PRIMARY KEY,
    sender_salt BLOB,
    content_salt BLOB,
    sender BLOB NOT NULL,
    content BLOB NOT NULL,
    version INTEGER NOT NULL,
    tag BLOB  -- the writer's, until the request has joined the chain
);
CREATE INDEX request_proof_waiting ON request_proof (request) WHERE tag IS NOT NULL;

-- Until the event has joined the chain. Not a column of `event`, whose rows an older gateway inserts by position.
CREATE TABLE event_tag (
    event INTEGER PRIMARY KEY,
    tag BLOB NOT NULL
);
