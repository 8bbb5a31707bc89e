-- The alerts' bookkeeping. All of it is private, and none is about a person. Numbers of time are seconds since the epoch.

CREATE INDEX event_kind_at ON event (kind, at);  -- also for readings, kept totals and the history of keys

-- What has been announced. gateway/alerts/faults.py has the rules.
CREATE TABLE fault (
    kind TEXT,
    subject TEXT,
    detail TEXT NOT NULL,
    seen_at REAL NOT NULL,
    calm_seconds REAL NOT NULL,
    ended_at REAL,
    PRIMARY KEY (kind, subject)
) STRICT;

CREATE TABLE alert_subscription (
    receiver TEXT,  -- the SHA-256 of its format and URL
    kind TEXT,
    since TEXT NOT NULL,
    PRIMARY KEY (receiver, kind)
) STRICT;

CREATE TABLE alert_delivery (
    receiver TEXT,
    event INTEGER,
    tries INTEGER NOT NULL,
    due_at REAL NOT NULL,  -- no gateway tries again before it
    is_done INTEGER NOT NULL,
    PRIMARY KEY (receiver, event)
) STRICT;
