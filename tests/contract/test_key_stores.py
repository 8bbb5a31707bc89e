"""What each store does for the managed keys."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gateway.audit.postgres.keys import PostgresKeyStore
from gateway.audit.sqlite.keys import SqliteKeyStore
from gateway.config.postgres_url import PostgresUrl
from gateway.keys.store import KeyChange, Secret, StoredKey
from testbed.postgres import query

KEY = StoredKey(
    "it's", {"allow": ["\0*"], "count": 0}, (Secret("new"), Secret("old", 1.5)), "2026-01-01 00:00:00.000000"
)


@pytest.fixture(params=["sqlite", "postgresql"])
def open_store(request, tmp_path, postgres):
    url = PostgresUrl(postgres.create_database()) if request.param == "postgresql" else None
    return lambda: closing(PostgresKeyStore(url, True) if url else SqliteKeyStore(tmp_path / "log.db", True))


def put(store, key):
    return store.change(key.name, lambda present: KeyChange(key, {"key": key.name}), "node")


def test_a_key_comes_back_as_it_was_stored_and_only_changes_are_read(open_store):
    with open_store() as store:
        first, second = put(store, KEY), put(store, KEY._replace(name="other"))
        assert store.changed_since(0) == [KEY._replace(revision=1), second]
        revoked = put(store, first._replace(revoked_at=KEY.created_at))
        assert store.changed_since(second.revision) == [revoked]
        with pytest.raises(ZeroDivisionError):
            store.change("third", lambda present: 1 / 0, "node")
        assert store.changed_since(revoked.revision) == [] and not store.has_history("other")


def test_changes_made_at_once_are_all_kept(open_store):
    def count_up(present):
        return KeyChange(present._replace(rules={"count": present.rules["count"] + 1}), {})

    def change_often(_):
        with open_store() as store:
            for _ in range(10):
                store.change(KEY.name, count_up, "node")

    with open_store() as store, ThreadPoolExecutor(3) as threads:
        put(store, KEY)
        list(threads.map(change_often, range(3)))
        assert [(key.rules, key.revision) for key in store.changed_since(0)] == [({"count": 30}, 31)]


def test_postgresqls_outlasts_a_lost_connection_and_a_newer_migration(postgres_url):
    with closing(PostgresKeyStore(PostgresUrl(postgres_url), True)) as store:
        stored = put(store, KEY)
        query(postgres_url, "INSERT INTO gateway_migration VALUES (999)")
        query(postgres_url, "INSERT INTO spend VALUES ('key', 'gone', '', current_date, 1)")
        others = "pg_stat_activity WHERE datname = current_database() AND application_name = 'llm-audit-gateway'"
        assert query(postgres_url, f"SELECT pg_terminate_backend(pid, 5000) FROM {others}")
        assert store.changed_since(0) == [stored] and store.has_history("gone")
    assert query(postgres_url, "SELECT kind FROM events") == [{"kind": "key"}]
