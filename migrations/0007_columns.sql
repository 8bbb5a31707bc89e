-- New columns of the existing tables, and the views that show them. Each is null in older rows.

ALTER TABLE request ADD COLUMN cost_source TEXT;
ALTER TABLE request ADD COLUMN holds_erased INTEGER;  -- its stored response has a turn that was erased
ALTER TABLE request ADD COLUMN request_masked INTEGER;
ALTER TABLE request ADD COLUMN reply_masked INTEGER;
ALTER TABLE request ADD COLUMN cached_from TEXT;
ALTER TABLE reply ADD COLUMN cache_digest TEXT;  -- by which an identical request finds it
CREATE INDEX reply_cache ON reply (cache_digest) WHERE cache_digest IS NOT NULL;
ALTER TABLE request ADD COLUMN batch_id TEXT;
ALTER TABLE request ADD COLUMN replay_of TEXT;
ALTER TABLE attempt ADD COLUMN billed TEXT;  -- a JSON list: the counts of each call of a model
ALTER TABLE attempt ADD COLUMN cost_source TEXT;  -- for its request, if the gateway dies

-- The few requests that had several attempts, whose cost may be shared between upstreams.
CREATE INDEX attempt_second ON attempt (request) WHERE number = 2;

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
    team, conversation_id, waited_for, content_missing, cost_source, request_masked, reply_masked,
    cached_from, batch_id, replay_of
FROM request;

DROP VIEW attempts;
CREATE VIEW attempts AS
SELECT
    request.id AS request_id, number, attempt.upstream, attempt.upstream_model, upstream_request_id, private,
    attempt.started_at, attempt.duration_ms, attempt.status, attempt.outcome, error_code,
    attempt.error || coalesce(
        (SELECT ': ' || text FROM error_detail AS detail WHERE detail.request = seq AND detail.attempt = number), ''
    ) AS error,
    changes, resumed_at, attempt.cost, billed
FROM attempt JOIN request ON request.seq = attempt.request;

-- The search index hashes differently from here on. A gateway builds it again.
DELETE FROM search_use;
DELETE FROM search_piece;
DELETE FROM search_segment;
