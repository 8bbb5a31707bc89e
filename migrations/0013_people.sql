-- The dashboard's sign-ins of people.
CREATE TABLE sign_in (
    cookie_digest TEXT PRIMARY KEY,
    person TEXT NOT NULL,
    in_groups TEXT NOT NULL,  -- a JSON list: those of the person's groups that the file named
    ends_at TEXT NOT NULL
) STRICT;

-- A hash of each one's id, so that the refusal can outlast an erasure.
CREATE TABLE disabled_user (digest TEXT PRIMARY KEY) STRICT;
