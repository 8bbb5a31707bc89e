-- The four views at the end are the public interface. The tables are private.

-- One row for each start of a gateway, kept until its rows are known to be finished.
CREATE TABLE run (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    started_at TEXT NOT NULL
);

-- Narrow, so that a scan of a million rows is quick. It holds no prompt or reply text.
CREATE TABLE request (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    run INTEGER NOT NULL,
    started_at TEXT NOT NULL,
    node TEXT NOT NULL,
    key_name TEXT,
    end_user TEXT,
    client_ip TEXT,
    user_agent TEXT,
    client_request_id TEXT,
    endpoint TEXT NOT NULL,
    model TEXT,
    stream INTEGER NOT NULL,
    status INTEGER,
    outcome TEXT NOT NULL,
    error TEXT,
    upstream TEXT,
    upstream_model TEXT,
    finish_reason TEXT,
    prompt_tokens INTEGER,
    completion_tokens INTEGER,
    cached_tokens INTEGER,
    usage_estimated INTEGER,
    cost REAL,
    queue_ms REAL,
    first_token_ms REAL,
    duration_ms REAL
);
CREATE INDEX request_started_at ON request (started_at);

-- The highest `seq` when requests were last deleted. A number is never used twice: readers keep their place by it.
CREATE TABLE pruned (seq INTEGER NOT NULL);
INSERT INTO pruned VALUES (0);

CREATE TABLE attempt (
    request INTEGER NOT NULL,
    number INTEGER NOT NULL,
    upstream TEXT NOT NULL,
    upstream_model TEXT NOT NULL,
    private INTEGER NOT NULL,
    started_at TEXT NOT NULL,
    upstream_request_id TEXT,
    duration_ms REAL,
    status INTEGER,
    outcome TEXT NOT NULL,
    error_code TEXT,
    error TEXT,
    PRIMARY KEY (request, number)
) WITHOUT ROWID;

-- Content lives in the next four tables alone. A request has a `reply` or `error_detail` only while it has a `body`,
-- so deleting the body of a running request also keeps its reply from being stored.

-- A message, a prompt or a list of tools, stored once however often it is sent.
CREATE TABLE piece (
    id INTEGER PRIMARY KEY,
    sha256 BLOB NOT NULL UNIQUE,
    json TEXT NOT NULL
);

CREATE TABLE body (
    request INTEGER PRIMARY KEY,
    fields TEXT NOT NULL,   -- the request's fields that are made of pieces: {"messages": [1, 2], "tools": 3}
    rest TEXT NOT NULL,     -- its other fields
    messages TEXT NOT NULL  -- the conversation in OpenAI's format, whatever the dialect: [1, 2]
);

CREATE TABLE reply (
    request INTEGER PRIMARY KEY,
    json TEXT NOT NULL
);

-- An upstream's own words, which can quote the prompt. Attempt 0 is the request itself.
CREATE TABLE error_detail (
    request INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (request, attempt)
) WITHOUT ROWID;

-- Apart from the requests, so that pruning them does not refill a budget.
CREATE TABLE spend (
    day TEXT NOT NULL,
    key_name TEXT NOT NULL,
    cost REAL NOT NULL,
    PRIMARY KEY (day, key_name)
) WITHOUT ROWID;

CREATE TABLE event (
    at TEXT NOT NULL,
    node TEXT NOT NULL,
    kind TEXT NOT NULL,
    detail TEXT NOT NULL
);

-- SQLite's JSON functions end a string at \u0000, which would hide the text after it. The text columns show it as
-- U+2400 instead; escaped backslashes are respelt first, so that only a real escape is replaced.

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
    (SELECT reply.json FROM reply WHERE reply.request = seq) AS response_json
FROM request;

CREATE VIEW attempts AS
SELECT
    request.id AS request_id, number, attempt.upstream, attempt.upstream_model, upstream_request_id, private,
    attempt.started_at, attempt.duration_ms, attempt.status, attempt.outcome, error_code,
    attempt.error || coalesce(
        (SELECT ': ' || text FROM error_detail AS detail WHERE detail.request = seq AND detail.attempt = number), ''
    ) AS error
FROM attempt JOIN request ON request.seq = attempt.request;

-- A piece that is a bare string, a prompt or an input to embed, reads as a user's message.
CREATE VIEW messages AS
SELECT
    request_id,
    position,
    CASE substr(stored, 1, 1) WHEN '"' THEN 'user' ELSE json_extract(stored, '$.role') END AS role,
    CASE
        WHEN substr(stored, 1, 1) = '"' THEN json_extract(readable, '$')
        WHEN json_type(stored, '$.content') = 'array' THEN (
            SELECT group_concat(json_extract(part.value, '$.text'), char(10))
            FROM json_each(readable, '$.content') AS part
            WHERE part.type = 'object'
        )
        ELSE json_extract(readable, '$.content')
    END AS text,
    CASE substr(stored, 1, 1) WHEN '"' THEN '{"role":"user","content":' || stored || '}' ELSE stored END AS json
FROM (
    SELECT
        request.id AS request_id,
        item.key AS position,
        piece.json AS stored,
        replace(replace(piece.json, '\\', '\u005c'), '\u0000', '\u2400') AS readable
    FROM request
    JOIN body ON body.request = request.seq
    CROSS JOIN json_each(body.messages) AS item
    CROSS JOIN piece ON piece.id = item.value
);

CREATE VIEW events AS SELECT at, node, kind, detail FROM event WHERE kind != 'rules';
