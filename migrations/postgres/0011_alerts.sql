-- The alerts' bookkeeping. All of it is private, and none is about a person. Numbers of time are seconds since the epoch.

CREATE INDEX event_kind_at ON event (kind, at);  -- also for readings, kept totals and the history of keys

-- What has been announced. gateway/alerts/faults.py has the rules.
CREATE TABLE fault (
    kind text,
    subject text,
    detail text NOT NULL,
    seen_at double precision NOT NULL,
    calm_seconds double precision NOT NULL,
    ended_at double precision,
    PRIMARY KEY (kind, subject)
);

CREATE TABLE alert_subscription (
    receiver text,  -- the SHA-256 of its format and URL
    kind text,
    since timestamptz NOT NULL,
    PRIMARY KEY (receiver, kind)
);

CREATE TABLE alert_delivery (
    receiver text,
    event bigint,
    tries integer NOT NULL,
    due_at double precision NOT NULL,  -- no gateway tries again before it
    is_done boolean NOT NULL,
    PRIMARY KEY (receiver, event)
);
