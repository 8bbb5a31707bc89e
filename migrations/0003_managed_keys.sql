-- The keys that are made at run time. A revoked key keeps its row, and so its name.
CREATE TABLE managed_key (
    name TEXT PRIMARY KEY,
    rules TEXT NOT NULL,    -- a JSON object
    secrets TEXT NOT NULL,  -- [[SHA-256, when it ends or null], ...]
    created_at TEXT NOT NULL,
    revoked_at TEXT,
    revision INTEGER NOT NULL UNIQUE  -- rises with each change, so that a gateway reads only what is new to it
);
