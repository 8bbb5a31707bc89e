-- What each MCP server tells the model: a tool's definition or the instructions, as pinned and as it now waits.
CREATE TABLE mcp_pin (
    server text NOT NULL,
    kind text NOT NULL,
    name text NOT NULL,
    version text NOT NULL,  -- of the protocol
    pinned text,
    waiting text,
    PRIMARY KEY (server, kind, name, version)
);

-- It signs the ids of a server's sessions, so that every gateway can tell whose each is.
CREATE TABLE mcp_secret (
    server text PRIMARY KEY,
    secret bytea NOT NULL
);
