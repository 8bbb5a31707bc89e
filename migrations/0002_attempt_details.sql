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

ALTER TABLE request ADD COLUMN team TEXT;
-- Only while the request runs: the rows of `user_spend` that it will be charged to, as [[owner, name, user], ...].
ALTER TABLE request ADD COLUMN user_budgets TEXT;

CREATE INDEX spend_key_name ON spend (key_name, day);

CREATE TABLE team_spend (
    day TEXT NOT NULL,
    team TEXT NOT NULL,
    cost REAL NOT NULL,
    PRIMARY KEY (team, day)
) WITHOUT ROWID;

-- Kept only where a key or a team gives each user a budget, and only for the current month.
CREATE TABLE user_spend (
    id INTEGER PRIMARY KEY AUTOINCREMENT,  -- never used twice, since rows are found first and deleted later
    day TEXT NOT NULL,
    owner TEXT NOT NULL,  -- 'key' or 'team'
    name TEXT NOT NULL,   -- the owner's
    user TEXT NOT NULL,   -- a digest of `end_user`
    cost REAL NOT NULL,
    UNIQUE (user, owner, name, day)
);
CREATE INDEX user_spend_day ON user_spend (day);

-- Each key's latest request among those up to `key_use_noted.seq`. Upkeep moves that on, so that requests need not.
CREATE TABLE key_use (
    key_name TEXT PRIMARY KEY,
    at TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE key_use_noted (seq INTEGER NOT NULL);
INSERT INTO key_use_noted VALUES (0);
