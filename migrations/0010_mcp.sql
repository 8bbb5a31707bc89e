-- What each MCP server tells the model: a tool's definition or the instructions, as pinned and as it now waits.
CREATE TABLE mcp_pin (
    server TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    version TEXT NOT NULL,  -- of the protocol
    pinned TEXT,
    waiting TEXT,
    PRIMARY KEY (server, kind, name, version)
) STRICT;

-- It signs the ids of a server's sessions, so that every gateway can tell whose each is.
CREATE TABLE mcp_secret (
    server TEXT PRIMARY KEY,
    secret BLOB NOT NULL
) STRICT;
