-- The hash of each id that a reply passed on from a provider's account, such as a container's or an item's. It lets
-- the same key name that id later, and tells which upstream can read an encrypted item.
CREATE TABLE provider_id (
    request bigint NOT NULL,
    digest bytea NOT NULL,
    upstream text NOT NULL,
    PRIMARY KEY (request, digest)
);
CREATE INDEX provider_id_digest ON provider_id (digest);

-- The planner's statistics are samples of the values, which `erase` would not reach.
ALTER TABLE provider_id ALTER digest SET STATISTICS 0;
