-- It holds no content: `path` says where the arguments are, in the reply or, for an MCP call, in the request.
CREATE TABLE tool_call (
    request bigint NOT NULL,
    number integer NOT NULL,
    name text NOT NULL,
    source text NOT NULL,
    server text,
    call_id text,
    path text,
    PRIMARY KEY (request, number)
);

-- The requests up to this one are yet to get their rows, which would take too long here. Empty once all have them.
CREATE TABLE tool_call_backlog (seq bigint NOT NULL);
INSERT INTO tool_call_backlog SELECT request FROM reply ORDER BY request DESC LIMIT 1;

CREATE VIEW tool_calls AS
SELECT id AS request_id, name, source, server, call_id, without_nul(CASE source
    WHEN 'mcp' THEN (SELECT rest::json FROM body WHERE body.request = seq)
    ELSE (SELECT reply.json::json FROM reply WHERE reply.request = seq)
END) #>> string_to_array(translate(substr(path, 3), '[]', '.'), '.') AS arguments
FROM tool_call JOIN request ON seq = tool_call.request;
