"""URLs as people and managed services write them, on both kinds of connection to a real PostgreSQL."""

import os
import socket
import ssl
from pathlib import Path

import pytest

from gateway.config.postgres_url import PostgresUrl
from gateway.db.connection import StoreUnavailable
from gateway.db.postgres import parameters
from gateway.db.postgres.async_connection import AsyncConnection
from gateway.db.postgres.connection import PostgresConnection
from testbed.postgres import query, running_postgres

IS_ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(params=["blocking", "on the event loop"])
def ask(request):
    async def value(url, sql="SELECT 1"):
        if request.param == "blocking":
            with PostgresConnection(PostgresUrl(url), "read") as db:
                return db.value(sql)
        connection = AsyncConnection(PostgresUrl(url))
        try:
            return (await connection.fetch_row(sql, seconds=5))[0]
        finally:
            connection.close()

    return value


@pytest.fixture(scope="module")
def encrypted():
    with running_postgres() as server:
        rules = Path(query(server.url(), "SHOW hba_file")[0]["hba_file"])
        rules.write_text(f"host template1 all 127.0.0.1/32 trust\n{rules.read_text()}")
        yield server.url().replace("127.0.0.1", "localhost") + "?hostaddr=127.0.0.1", server.use_tls()


@pytest.mark.parametrize(
    ("stated", "setting", "value"),
    [
        ("connect_timeout=10", "application_name", "llm-audit-gateway"),
        ("application_name=mine", "application_name", "mine"),
        ("search_path=a,+b&options=-c%20work_mem%3D5MB", "search_path", "a, b"),
        ("search_path=a&options=-c+work_mem%3D5MB", "work_mem", "5MB"),
        ("database=not_the_paths&sslmode=", "application_name", "llm-audit-gateway"),
    ],
)
async def test_a_urls_parameters_take_effect(ask, postgres, stated, setting, value):
    assert await ask(f"{postgres.url()}?{stated}", f"SELECT current_setting('{setting}')") == value


async def test_a_silent_host_is_given_up_after_the_urls_own_timeout(ask, postgres, monkeypatch):
    monkeypatch.setattr(parameters, "CONNECT_SECONDS", "would be refused")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = postgres.url().replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")
        assert await ask(f"{url}?connect_timeout=2") == 1


async def test_a_scheme_in_capitals_and_a_bare_percent_sign_are_read(ask, postgres):
    query(postgres.url(), "DROP ROLE IF EXISTS percent; CREATE ROLE percent LOGIN PASSWORD '100%'")
    assert await ask(f"POSTGRES://percent:100%@127.0.0.1:{postgres.port}/postgres") == 1


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ("channel_binding=require", "channel binding"),
        ("sslrootcert=system", "SSL was required"),
        ("sslrootcert=system&sslmode=require", "weak sslmode"),
        ("sslmod=hunter2", '"sslmod"'),
        ("sslmode=hunter2", "invalid sslmode"),
        ("connect_timeout=hunter2", "connect_timeout"),
    ],
)
async def test_no_parameter_is_dropped(ask, postgres, monkeypatch, stated, words):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(StoreUnavailable, match=words) as caught:
        await ask(f"{postgres.url()}?{stated}")
    assert "hunter2" not in str(caught.value) and postgres.password not in str(caught.value)


async def test_the_systems_certificates_are_those_that_python_knows(ask, encrypted, monkeypatch):
    url, certificate = encrypted
    url += "&sslrootcert=system&channel_binding=require"
    for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.setenv(variable, "")  # so that it is put back afterwards
        monkeypatch.delenv(variable)
    with pytest.raises(StoreUnavailable, match="certificate verify failed"):
        await ask(url)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    paths = ssl.get_default_verify_paths()._replace(cafile=str(certificate))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)
    assert await ask(url, IS_ENCRYPTED)
    with pytest.raises(StoreUnavailable, match="does not match host name"):
        await ask(url.replace("@localhost", "@127.0.0.1"))


async def test_channel_binding_refuses_an_encrypted_server_that_does_not_prove_itself(ask, encrypted):
    url = encrypted[0].replace("/postgres?", "/template1?")
    assert await ask(url, IS_ENCRYPTED)
    with pytest.raises(StoreUnavailable, match="channel binding required"):
        await ask(f"{url}&channel_binding=require")


async def test_an_unreadable_home_folder_costs_no_encryption(ask, encrypted, tmp_path, monkeypatch):
    url, _ = encrypted
    await ask(url)  # so that all is imported
    (home := tmp_path / "home").mkdir(mode=0)
    monkeypatch.setenv("HOME", str(home))
    user = os.geteuid()
    os.seteuid(user or 65534)  # root can read anything
    try:
        assert await ask(url, IS_ENCRYPTED)
        monkeypatch.setenv("PGSSLCERTMODE", "require")
        with pytest.raises(StoreUnavailable, match="certificate"):
            await ask(f"{url}&sslmode=require")
    finally:
        os.seteuid(user)
        home.chmod(0o700)
