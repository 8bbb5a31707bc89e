-- Each column is null in the rows that an older gateway wrote, or is still writing.
ALTER TABLE request ADD COLUMN waited_for TEXT;
ALTER TABLE request ADD COLUMN content_missing TEXT;
ALTER TABLE request ADD COLUMN conversation_id TEXT;
-- The last message of a conversation's turn, by which the next turn finds this one.
ALTER TABLE request ADD COLUMN last_piece INTEGER;
-- Of the secret in a response's id.
ALTER TABLE request ADD COLUMN response_digest BLOB;

-- The request that opens an unnamed conversation lends it its id, and is found by that.
CREATE INDEX request_conversation ON request (conversation_id) WHERE conversation_id != id;
CREATE INDEX request_last_piece ON request (last_piece, key_name) WHERE last_piece IS NOT NULL;
CREATE INDEX request_response ON request (response_digest) WHERE response_digest IS NOT NULL;

CREATE TABLE finding (
    request INTEGER NOT NULL,
    number INTEGER NOT NULL,
    guard TEXT NOT NULL,
    detector TEXT NOT NULL,
    action TEXT NOT NULL,
    position INTEGER,
    PRIMARY KEY (request, number)
) WITHOUT ROWID;

-- The order in which requests ended, by which readers keep their place. An end that is corrected comes again.
-- The newest row is never deleted, so that no id is used twice.
CREATE TABLE ending (
    id INTEGER PRIMARY KEY,
    request INTEGER NOT NULL,
    is_correction INTEGER NOT NULL DEFAULT 0
);
INSERT INTO ending (id, request) SELECT seq, seq FROM request WHERE outcome != 'running';
CREATE INDEX ending_correction ON ending (request) WHERE is_correction;
-- A trigger, so that it also holds for an older gateway that is still draining.
CREATE TRIGGER request_ended AFTER UPDATE OF outcome ON request WHEN new.outcome != old.outcome
BEGIN
    INSERT INTO ending (request, is_correction) VALUES (new.seq, old.outcome != 'running');
END;

DROP VIEW requests;
CREATE VIEW requests AS
SELECT
    id, started_at, node, key_name, end_user, client_ip, user_agent, client_request_id, endpoint, model, stream,
    status, outcome,
    error || coalesce((SELECT ': ' || text FROM error_detail WHERE request = seq AND attempt = 0), '') AS error,
    upstream, upstream_model, finish_reason, prompt_tokens, completion_tokens, cached_tokens, usage_estimated, cost,
    queue_ms, first_token_ms, duration_ms,
    (
        SELECT coalesce(json_extract(choice.value, '$.message.content'), json_extract(choice.value, '$.text'))
        FROM reply, json_each(replace(replace(reply.json, '\\', '\u005c'), '\u0000', '\u2400'), '$.choices') AS choice
        WHERE reply.request = seq
        LIMIT 1
    ) AS response_text,
    (
        SELECT CASE body.fields WHEN '{}' THEN body.rest ELSE
            '{' || (
                SELECT group_concat(json_quote(field.key) || ':' || CASE field.type
                    WHEN 'array' THEN '[' || (
                        SELECT group_concat((SELECT piece.json FROM piece WHERE piece.id = item.value))
                        FROM json_each(field.value) AS item
                    ) || ']'
                    ELSE (SELECT piece.json FROM piece WHERE piece.id = field.value)
                END)
                FROM json_each(body.fields) AS field
            ) || CASE body.rest WHEN '{}' THEN '}' ELSE ',' || substr(body.rest, 2) END
        END
        FROM body WHERE body.request = seq
    ) AS request_json,
    (SELECT reply.json FROM reply WHERE reply.request = seq) AS response_json,
    team, conversation_id, waited_for, content_missing
FROM request;

CREATE VIEW conversations AS
SELECT
    conversation_id AS id, key_name, end_user, min(started_at) AS started_at, max(started_at) AS last_at,
    count(*) AS requests, sum(prompt_tokens) AS prompt_tokens, sum(completion_tokens) AS completion_tokens,
    sum(cost) AS cost
FROM request WHERE conversation_id IS NOT NULL GROUP BY conversation_id, key_name, end_user;

CREATE VIEW findings AS
SELECT request.id AS request_id, guard, detector, action, position
FROM finding JOIN request ON request.seq = finding.request;
