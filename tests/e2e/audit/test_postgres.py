"""The real command on a real PostgreSQL: serving, the deaths of gateways and of the database, and moving in."""

import asyncio
import itertools
import json
import re
import shutil
import signal
import subprocess
import sys

import pytest

from gateway.audit.reading.requests import request_content
from gateway.audit.runs import close_dead_runs
from gateway.audit.upkeep.copying import Copy
from gateway.db import connect
from testbed.harness import COMMAND, ROOT, run_command, until
from testbed.postgres import USER, query, running_postgres
from testbed.provision import postgresql
from testbed.scripted import ANSWER
from tests.contract.test_stores import everything_read, varied_records
from tests.support import release_b1ffbf0 as release
from tests.support.faults import paused
from tests.support.stores import AnyLog

KEYS = [{"name": "app", "key": "sk-app", "roles": ["admin"]}]
UNUSED_UPSTREAM = "upstreams: [{name: up, type: llamacpp, url: 'http://127.0.0.1:1'}]"
PRICED = {"chat": {"price": {"input": 100_000, "output": 200_000}}}  # a scripted answer then costs 1.6


@pytest.fixture
def start_node(start_gateway):
    async def start(upstream, url, node="one", **audit):
        return await start_gateway(
            upstream.config(models=PRICED), node=node, keys=KEYS, audit={"database": url} | audit
        )

    return start


def outcomes(url):
    return {row["node"]: row["outcome"] for row in query(url, "SELECT node, outcome FROM requests ORDER BY started_at")}


def spent(url):
    return query(url, "SELECT coalesce(sum(cost), 0) AS cost FROM spend")[0]["cost"]


async def test_a_gateway_records_before_sending_and_shows_no_password(start_node, scripted, postgres, postgres_url):
    gate = asyncio.Event()
    gateway = await start_node(await scripted(paused(gate)), postgres_url)
    async with gateway.open_stream("sk-app", messages=[{"role": "user", "content": "Nul\0here"}]) as response:
        assert query(postgres_url, "SELECT text FROM messages") == [{"text": "Nul\u2400here"}]
        gate.set()
        await response.read()
    await until(lambda: outcomes(postgres_url) == {"one": "ok"})
    page = f"/ui/requests/{response.headers['x-request-id']}"
    shown = []
    for path, words in (
        ("/ui?period=1h", "1.60"),
        ("/ui/requests?text=HERE", page),
        (page, ANSWER),
        (f"{page}/request.json", r"Nul\u0000here"),
        ("/metrics", "gateway_audit_writable 1"),
    ):
        shown.append((await gateway.get(path, "sk-app")).body.decode())
        assert words in shown[-1], path
    await gateway.reload(gateway.config | {"audit": {"database": postgres_url, "keep_bodies_days": 1e-6}})
    await until(lambda: not query(postgres_url, "SELECT 1 FROM piece"))
    for arguments, words in (
        (["check", "--against-log"], "No change for 1 logged request"),
        (["prune"], "Deleted 0 requests"),
        (["backup", "copy.db"], "pg_dump"),
    ):
        done = await gateway.command(*arguments)
        shown.append(done.stdout + done.stderr)
        assert words in shown[-1]
    assert await gateway.stop() == 0
    assert query(postgres_url, "SELECT * FROM run") == []
    events = query(postgres_url, "SELECT kind, detail FROM event ORDER BY id")
    assert [events[0]["kind"], events[-1]["kind"]] == ["start", "stop"]
    assert postgres.password not in "".join([*shown, gateway.log, str(events)])
    assert not list(gateway.folder.glob("*.db*"))


async def test_a_dead_and_a_frozen_gateway(start_node, scripted, postgres_url):
    gate = asyncio.Event()
    upstream = await scripted(paused(gate), paused(gate))
    dead, frozen, _ = [await start_node(upstream, postgres_url, node) for node in ("dead", "frozen", "living")]
    async with dead.open_stream("sk-app"), frozen.open_stream("sk-app") as late:
        await dead.stop(signal.SIGKILL)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            await until(lambda: set(outcomes(postgres_url).values()) == {"interrupted"}, 40)
            assert query(postgres_url, "SELECT node FROM run") == [{"node": "living"}]
            estimate = spent(postgres_url) / 2
            assert estimate > 0
            gate.set()
            waiting = asyncio.create_task(frozen.chat("sk-app"))
        finally:
            frozen.process.send_signal(signal.SIGCONT)
        assert (await late.read()).endswith(b"data: [DONE]\n\n")
    assert (await waiting).text == ANSWER
    assert query(postgres_url, "SELECT node FROM run ORDER BY 1") == [{"node": "frozen"}, {"node": "living"}]
    rows = query(postgres_url, "SELECT node, outcome FROM requests ORDER BY 1")
    assert [tuple(row.values()) for row in rows] == [("dead", "interrupted"), ("frozen", "ok"), ("frozen", "ok")]
    assert spent(postgres_url) == pytest.approx(estimate + 2 * 1.6)


async def test_the_databases_death_and_return(start_node, scripted):
    gate = asyncio.Event()
    upstream = await scripted(paused(gate))
    with running_postgres() as server:
        url = server.create_database()
        strict, lenient = [await start_node(upstream, url, mode, on_failure=mode) for mode in ("refuse", "serve")]
        async with strict.open_stream("sk-app") as stream:
            server.kill()
            await until(lambda: "CANNOT BE WRITTEN" in lenient.log)  # although it is idle
            refused = await strict.chat("sk-app")
            assert (refused.status, refused.json["error"]["code"]) == (503, "audit_unavailable")
            assert len(upstream.requests) == 1
            assert (await strict.get("/health")).status == 503
            assert (await strict.get("/ui", "sk-app")).status == 503
            assert (await lenient.chat("sk-app")).text == ANSWER
            gate.set()
            assert (await stream.read()).endswith(b"data: [DONE]\n\n")
        server.start()
        await until(lambda: all("can be written again" in node.log for node in (strict, lenient)))
        assert (outcomes(url), spent(url)) == ({"refuse": "ok"}, pytest.approx(1.6))
        counted = "SELECT node, sum((detail ->> 'count')::integer) FROM events WHERE kind = 'unrecorded' GROUP BY 1"
        assert {row["node"]: row["sum"] for row in query(url, counted)} == {"refuse": 1, "serve": 1}
        assert (await strict.chat("sk-app")).text == ANSWER
        assert query(url, "SELECT count(*) FROM messages") == [{"count": 2}]
        assert server.password not in strict.log + lenient.log


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda url: url + "_missing", "does not exist"),
        (lambda url: url.replace("@", "x@"), "password authentication failed"),
        (lambda url: url.replace("@", "/x@"), "line 1: audit.database: must be postgresql://"),
        (lambda url: url.replace("postgresql:", "postgresql+psycopg:"), "a URL that starts with postgresql://"),
        (lambda url: url + "?sslmode=x", "not valid"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(tmp_path, postgres, spoil, words):
    (tmp_path / "config.yaml").write_text(f"audit: {{database: '{spoil(postgres.url())}'}}\n{UNUSED_UPSTREAM}")
    done = run_command("serve", cwd=tmp_path)
    assert (done.returncode, words in done.stderr, postgres.password in done.stderr) == (1, True, False), done.stderr


@pytest.mark.parametrize("name", ["logs", "check"])
def test_a_missing_extra_is_explained(tmp_path, postgres, name):
    (tmp_path / "config.yaml").write_text(f"audit: {{database: '{postgres.url()}'}}\n{UNUSED_UPSTREAM}")
    program = "import sys; sys.modules['psycopg'] = None; import gateway.cli; gateway.cli.main()"
    done = run_command(name, cwd=tmp_path, command=[sys.executable, "-c", program])
    assert done.returncode == 1 and "needs the `postgres` extra" in done.stderr


async def test_copy_log_can_be_interrupted_and_run_again(tmp_path, postgres_url):
    source, target = await AnyLog(tmp_path / "gateway.db").open(), AnyLog(postgres_url)
    await source.write(*varied_records())
    assert "Stop it first" in (await source.run("copy-log", postgres_url, succeeds=False)).stderr
    await source.close()

    def copy_until_interrupted(db):
        def interrupt(rows):
            if next(sent) == sum(copying.sizes.values()) - 1:
                raise InterruptedError

        with db.snapshot(), connect(target.database, "create") as new:
            copying, sent = Copy(db), itertools.count(1)
            copying.into(new, "operator", None, interrupt)

    await source.maintain(close_dead_runs)
    with pytest.raises(InterruptedError):
        await source.read(copy_until_interrupted)
    assert "Copied 6 requests" in (await source.run("copy-log", postgres_url)).stdout
    assert "had already been copied" in (await source.run("copy-log", postgres_url)).stdout
    assert await everything_read(target) == await everything_read(source)

    pieces = target.query("SELECT count(*) + 1 FROM piece")
    for log in (source, target):
        await (await log.open()).add("Hello", "New")
        await log.close()
    assert target.query("SELECT count(*) FROM piece") == pieces
    assert "is not empty" in (await source.run("copy-log", postgres_url, succeeds=False)).stderr


def test_copy_log_brings_managed_keys(tmp_path, postgres_url):
    (tmp_path / "config.yaml").write_text(f"managed_keys: true\n{UNUSED_UPSTREAM}")
    assert run_command("key", "add", "webui", cwd=tmp_path).returncode == 0
    assert run_command("copy-log", postgres_url, cwd=tmp_path).returncode == 0
    assert query(postgres_url, "SELECT name FROM managed_key") == [{"name": "webui"}]


async def test_a_role_that_only_owns_its_database_can_write_follow_and_erase(postgres):
    postgres_url = postgres.create_database()
    name = postgres_url.rpartition("/")[2]
    query(postgres_url, f"CREATE ROLE {name} LOGIN PASSWORD '{postgres.password}'")
    query(postgres_url, f"ALTER DATABASE {name} OWNER TO {name}")
    log = await AnyLog(postgres_url.replace(f"//{USER}:", f"//{name}:")).open()
    arguments = ["logs", "--follow", "--format", "jsonl", "--database", log.location]
    follower = await asyncio.create_subprocess_exec(*COMMAND, *arguments, stdout=subprocess.PIPE)
    try:
        for text in ("First", "Second"):
            await log.add(text)
            assert json.loads(await follower.stdout.readline())["preview"] == text
    finally:
        follower.send_signal(signal.SIGINT)
    assert await follower.wait() == 0
    assert "Erased 2 requests" in (await log.run("erase", "--key", "app", "--yes")).stdout
    await log.close()


async def test_copy_log_takes_the_last_releases_log(tmp_path, postgres_url):
    source, target = AnyLog(shutil.copy(release.FOLDER / "gateway.db", tmp_path / "old.db")), AnyLog(postgres_url)
    await source.run("migrate")
    await source.run("copy-log", postgres_url)
    assert await everything_read(target) == await everything_read(source)
    assert len(target.query("SELECT * FROM events")) == len(source.query("SELECT * FROM events")) + 1


async def test_the_manuals_queries_dump_and_clearing(postgres, postgres_url):
    log = await AnyLog(postgres_url).open()
    await log.write(*varied_records())
    await log.add("zebra-7741", reply="zebra-7741", end_user="zebra-7741", extra={"stop": "zebra-7741"})
    await log.close()
    *queries, clearing = re.findall("```sql\n(.*?)```", (ROOT / "docs/guides/postgresql.md").read_text(), re.DOTALL)
    for sql in queries:
        assert await log.rows("sql", sql)
    assert "without_nul" in (await log.run("sql", "SELECT request_json -> 'n' FROM requests", succeeds=False)).stderr

    def is_in_data_files():
        log.query("CHECKPOINT")
        ((folder,),) = log.query(
            "SELECT current_setting('data_directory') || '/base/' || oid FROM pg_database"
            " WHERE datname = current_database()"
        )
        return subprocess.run(["grep", "-rq", "zebra-7741", folder]).returncode == 0

    assert is_in_data_files()
    assert "Not erased: the bytes" in (await log.run("erase", "--user", "zebra-7741", "--yes")).stdout
    log.query(clearing)
    assert not is_in_data_files()

    restored = AnyLog(postgres.create_database())
    dump = subprocess.check_output([postgresql() / "pg_dump", "--format=custom", postgres_url])
    subprocess.run([postgresql() / "pg_restore", "--dbname", restored.location], input=dump, check=True)
    assert await everything_read(restored) == await everything_read(log)
    added = await (await restored.open()).add("Hello")
    await restored.close()
    assert (
        json.loads(await restored.read(request_content, added.id, "request_json"))["messages"][0]["content"] == "Hello"
    )
