"""Migrations and leases, on a real PostgreSQL. Time passes by moving the rows' times back."""

import asyncio
from contextlib import ExitStack, closing

import pytest

from gateway.audit.commit.lease import Lease
from gateway.config.postgres_url import PostgresUrl
from gateway.core.errors import UserError
from gateway.db.connection import StoreUnavailable
from gateway.db.postgres.async_connection import AsyncConnection
from gateway.db.postgres.connection import PostgresConnection
from testbed.postgres import query, session


async def migrated(text):
    def migrate():
        with PostgresConnection(url, "create") as db:
            db.migrate()

    url = PostgresUrl(text)
    await asyncio.to_thread(migrate)
    return url


@pytest.fixture
async def leases(postgres_url):
    url = await migrated(postgres_url)
    both = Lease(url, "one"), Lease(url, "two")
    for lease in both:
        await lease.begin()
    query(postgres_url, "UPDATE uptime SET reachable_since = pg_postmaster_start_time()")
    yield both
    for lease in both:
        await lease.end()


def let_run_out(url, node):
    query(url, "UPDATE run SET renewed_at = now() - interval '1 hour' WHERE node = $1", node)


def nodes_after_a_look(url):
    query(url, "SELECT end_a_dead_run()")
    return [row["node"] for row in query(url, "SELECT node FROM run ORDER BY 1")]


async def test_gateways_that_start_together_migrate_once(postgres_url):
    await asyncio.gather(*(migrated(postgres_url) for _ in range(4)))
    assert len(query(postgres_url, "SELECT * FROM gateway_migration")) == len(PostgresConnection.migrations)


async def test_a_start_ends_the_stalled_sessions_of_the_gateway_and_no_others(postgres_url):
    url, ours = await migrated(postgres_url), f"{postgres_url}?application_name=llm-audit-gateway"
    with ExitStack() as stack:
        sessions = [stack.enter_context(closing(session(each))) for each in (ours, ours, ours, postgres_url)]
        with_lock, with_row, reader, psql = sessions
        with_lock.execute("BEGIN; SELECT take_log_lock()")
        with_row.execute("BEGIN; INSERT INTO key_use VALUES ('one', now())")
        reader.execute("BEGIN; SELECT FROM key_use")
        psql.execute("BEGIN; INSERT INTO key_use VALUES ('other', now())")
        await asyncio.sleep(4)
        lease = Lease(url, "new")
        await lease.begin()
        await lease.end()
        query(
            postgres_url, "SET lock_timeout = '5s'; SELECT take_log_lock(); INSERT INTO key_use VALUES ('one', now())"
        )
        for spared in (reader, psql):
            spared.execute("COMMIT")


async def test_a_promotion_is_told_to_one_gateway_until_it_has_heard(postgres_url, leases):
    one, two = leases
    known = one.restart
    query(postgres_url, "DELETE FROM uptime")  # as a promotion does
    await one.renew()

    def is_told(lease, restart):
        return (
            query(postgres_url, "SELECT * FROM look_back($1, $2)", lease.id, restart)[0]["whole_until_utc"] is not None
        )

    assert [is_told(one, known), is_told(two, known), is_told(one, known)] == [True, False, True]
    assert not is_told(one, one.restart)


async def test_a_database_that_is_not_ours_to_use_is_refused(postgres):
    foreign, newer = postgres.create_database(), postgres.create_database()
    query(foreign, "CREATE TABLE customers ()")
    await migrated(newer)
    query(newer, "INSERT INTO gateway_migration VALUES (999)")
    latin = postgres.create_database("ENCODING 'LATIN1' TEMPLATE template0")
    for url, words in ((foreign, "another program's"), (newer, "newer version"), (latin, "UTF8")):
        with pytest.raises(UserError, match=words) as caught:
            await migrated(url)
        assert postgres.password not in str(caught.value)


async def test_a_lease_that_ran_out_takes_what_refers_to_it_and_can_be_regained(postgres_url, leases):
    _, two = leases
    regained = []
    two.on_regained.append(lambda: regained.append(True))
    query(postgres_url, "CREATE TABLE held (run bigint REFERENCES run ON DELETE CASCADE)")
    query(postgres_url, "INSERT INTO held VALUES ($1)", two.id)
    query(postgres_url, "CREATE OR REPLACE FUNCTION lease_length() RETURNS interval RETURN interval '0.2 s'")
    await asyncio.sleep(0.2)
    query(postgres_url, "UPDATE run SET renewed_at = 'infinity' WHERE node = 'one'")
    assert nodes_after_a_look(postgres_url) == ["one"]
    assert query(postgres_url, "SELECT * FROM held") == []
    await two.renew()
    assert regained and two.is_held
    assert query(postgres_url, "SELECT node FROM run WHERE id = $1", two.id) == [{"node": "two"}]


@pytest.mark.parametrize("outage", ["crash", "unreachable"])
async def test_leases_can_be_reclaimed_after_the_database_was_away(postgres_url, leases, outage):
    one, _ = leases
    let_run_out(postgres_url, "two")
    if outage == "crash":
        query(postgres_url, "DELETE FROM uptime")
    else:
        let_run_out(postgres_url, "one")
    await one.renew()
    assert nodes_after_a_look(postgres_url) == ["one", "two"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:hunter2@db:5433/log?sslmode=require", "postgresql://me@db:5433/log"),
        ("postgres://db/log?password=hunter2", "postgres://db/log"),
        ("postgres://db/log?password=hunter2&dbname=other", "postgres://db/log?dbname=other"),
        ("postgresql://me:hunter2%40@[::1]:5432,b/log", "postgresql://me@[::1]:5432,b/log"),
        ("postgresql:///log", "postgresql:///log"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert (f"{PostgresUrl(url)}", repr(PostgresUrl(url)), PostgresUrl(url).reveal()) == (shown, shown, url)


@pytest.mark.parametrize("password", ["hunter2/x", "1/hunter2", "1?hunter2", "1#hunter2", "a@hunter2", "[hunter2"])
def test_a_password_that_breaks_the_url_is_not_quoted(password):
    with pytest.raises(ValueError, match="%XX") as caught:
        PostgresUrl(f"postgresql://me:{password}@db/log")
    assert "hunter2" not in str(caught.value)


async def test_a_wrong_password_is_not_quoted(postgres):
    with pytest.raises(StoreUnavailable, match="password authentication failed") as caught:
        await AsyncConnection(PostgresUrl(postgres.url().replace(postgres.password, "hunter2"))).connected()
    assert "hunter2" not in str(caught.value)
