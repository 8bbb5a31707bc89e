-- It holds no content: `path` says where the arguments are, in the reply or, for an MCP call, in the request.
CREATE TABLE tool_call (
    request INTEGER NOT NULL,
    number INTEGER NOT NULL,
    name TEXT NOT NULL,
    source TEXT NOT NULL,
    server TEXT,
    call_id TEXT,
    path TEXT,
    PRIMARY KEY (request, number)
) STRICT, WITHOUT ROWID;
CREATE INDEX tool_call_id ON tool_call (call_id);  -- without it, SQLite joins asked to run calls pair by pair

-- The requests up to this one are yet to get their rows, which would take too long here. Empty once all have them.
CREATE TABLE tool_call_backlog (seq INTEGER NOT NULL) STRICT;
INSERT INTO tool_call_backlog SELECT request FROM reply ORDER BY request DESC LIMIT 1;

CREATE VIEW tool_calls AS
SELECT request_id, name, source, server, call_id, CAST(json_extract(
    CASE instr(json, '\u0000') WHEN 0 THEN json ELSE replace(replace(json, '\\', '\u005c'), '\u0000', '\u2400') END,
    path
) AS TEXT) AS arguments
FROM (
    SELECT id AS request_id, name, source, server, call_id, path, CASE source
        WHEN 'mcp' THEN (SELECT rest FROM body WHERE body.request = seq)
        ELSE (SELECT json FROM reply WHERE reply.request = seq)
    END AS json
    FROM tool_call JOIN request ON seq = tool_call.request
);
