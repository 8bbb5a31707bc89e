-- Each column is null in the rows that an older gateway wrote, or is still writing.
ALTER TABLE attempt ADD COLUMN changes TEXT;
ALTER TABLE attempt ADD COLUMN resumed_at INTEGER;
-- While an attempt runs, these two are an estimate for its prompt, which is what counts if the gateway dies.
ALTER TABLE attempt ADD COLUMN prompt_tokens INTEGER;
ALTER TABLE attempt ADD COLUMN cost REAL;

DROP VIEW attempts;
CREATE VIEW attempts AS
SELECT
    request.id AS request_id, number, attempt.upstream, attempt.upstream_model, upstream_request_id, private,
    attempt.started_at, attempt.duration_ms, attempt.status, attempt.outcome, error_code,
    attempt.error || coalesce(
        (SELECT ': ' || text FROM error_detail AS detail WHERE detail.request = seq AND detail.attempt = number), ''
    ) AS error,
    changes, resumed_at, attempt.cost
FROM attempt JOIN request ON request.seq = attempt.request;
