"""What each store does for the managed keys."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.config.postgres_url import PostgresUrl
from gateway.db import connect
from gateway.keys.store import KeyChange, KeyStore, Secret, StoredKey, keys_changed_since
from testbed.postgres import query
from tests.support.stores import pool_of

KEY = StoredKey(
    "it's", {"allow": ["\0*"], "count": 0}, (Secret("new"), Secret("old", 1.5)), "2026-01-01 00:00:00.000000"
)


@pytest.fixture(params=["sqlite", "postgresql"])
def open_log(request, tmp_path, postgres):
    database = PostgresUrl(postgres.create_database()) if request.param == "postgresql" else tmp_path / "log.db"
    return lambda: connect(database, "create")


def put(db, key):
    return KeyStore(db).change(key.name, lambda present: KeyChange(key, {"key": key.name}), "node")


def test_a_key_comes_back_as_it_was_stored_and_only_changes_are_read(open_log):
    with open_log() as db:
        first, second = put(db, KEY), put(db, KEY._replace(name="other"))
        assert keys_changed_since(db, 0) == [KEY._replace(revision=first.revision), second]
        revoked = put(db, first._replace(revoked_at=KEY.created_at))
        assert keys_changed_since(db, second.revision) == [revoked]
        with pytest.raises(ZeroDivisionError):
            KeyStore(db).change("third", lambda present: 1 / 0, "node")
        assert keys_changed_since(db, revoked.revision) == [] and not KeyStore(db).has_history("other")


def test_changes_made_at_once_are_all_kept(open_log):
    def count_up(present):
        return KeyChange(present._replace(rules={"count": present.rules["count"] + 1}), {"action": "set"})

    def change_often(_):
        with open_log() as db:
            for _ in range(10):
                KeyStore(db).change(KEY.name, count_up, "node")

    with open_log() as db, ThreadPoolExecutor(3) as threads:
        put(db, KEY)
        list(threads.map(change_often, range(3)))
        assert [key.rules for key in keys_changed_since(db, 0)] == [{"count": 30}]
        assert db.value("SELECT count(*) FROM event") == 31


async def test_reading_keys_outlasts_a_lost_connection_and_a_newer_migration(postgres_url):
    with connect(PostgresUrl(postgres_url), "create") as db:
        stored = put(db, KEY)
    async with pool_of(PostgresUrl(postgres_url)) as pool:
        assert await pool.read(keys_changed_since, 0) == [stored]
        query(postgres_url, "INSERT INTO gateway_migration VALUES (999)")
        query(postgres_url, "INSERT INTO spend VALUES ('key', 'gone', '', current_date, 1)")
        others = "pg_stat_activity WHERE datname = current_database() AND application_name = 'llm-audit-gateway'"
        assert query(postgres_url, f"SELECT pg_terminate_backend(pid, 5000) FROM {others}")
        assert await pool.read(keys_changed_since, 0) == [stored]
        assert await pool.read(lambda db: KeyStore(db).has_history("gone"))
    assert query(postgres_url, "SELECT kind FROM events") == [{"kind": "key"}]
