-- The dashboard's sign-ins of people.
CREATE TABLE sign_in (
    cookie_digest text PRIMARY KEY,
    person text NOT NULL,
    in_groups text NOT NULL,  -- a JSON list: those of the person's groups that the file named
    ends_at text NOT NULL
);

-- A hash of each one's id, so that the refusal can outlast an erasure.
CREATE TABLE disabled_user (digest text PRIMARY KEY);

-- The planner's statistics are samples of the values, which `erase` would not reach.
ALTER TABLE sign_in ALTER person SET STATISTICS 0;
ALTER TABLE managed_key ALTER rules SET STATISTICS 0;

-- So that a key's sign-ins can be ended without their cookies. Those that have no name end now.
DELETE FROM dashboard_session;
ALTER TABLE dashboard_session ADD key_name text NOT NULL;
