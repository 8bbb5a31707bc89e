"""The logs that release 373bd05 wrote, in SQLite and PostgreSQL, still open whole and can be worked on."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, closing

import pytest
import pytest_asyncio

from testbed.postgres import query
from tests.support import release_373bd05 as release
from tests.support.faults import origin, refusal, said
from tests.support.installation import ENGINES, VIEWS, installed
from tests.support.varied_traffic import ACCOUNT, ANSWERED, CLAUDE_CODE_USER, OLDER_CLAUDE_CODE_USER

pytestmark = pytest.mark.asyncio(loop_scope="module")

EXPECTED = {engine: release.expected(engine) for engine in ENGINES}
# Budgets count today's spend, so it is moved there in the release's own tables. Tomorrow's covers midnight.
SPEND_TODAY = {
    "sqlite": [
        *(f"UPDATE {table} SET day = date('now')" for table in ("spend", "team_spend", "user_spend")),
        "INSERT INTO spend SELECT date(day, '+1 day'), key_name, cost FROM spend",
        "INSERT INTO team_spend SELECT date(day, '+1 day'), team, cost FROM team_spend",
        "INSERT INTO user_spend SELECT NULL, date(day, '+1 day'), owner, name, user, cost FROM user_spend",
    ],
    "postgres": [
        "UPDATE spend SET day = current_date",
        "INSERT INTO spend SELECT owner, name, user_digest, day + 1, cost FROM spend",
    ],
}


@asynccontextmanager
async def restored(engine, folder, postgres):
    if engine == "sqlite":
        database = "gateway.db"
        release.restore_sqlite(folder / database)
        with closing(sqlite3.connect(folder / database)) as connection:
            connection.executescript(";".join(SPEND_TODAY[engine]))
    else:
        database = postgres.create_database()
        release.restore_postgres(database)
        for statement in SPEND_TODAY[engine]:
            query(database, statement)
    async with installed(folder, release.CONFIG, database) as log:
        yield log


@asynccontextmanager
async def upgraded(engine, folder, postgres):
    async with restored(engine, folder, postgres) as log:
        await log.output("migrate")
        yield log


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def expected(engine):
    return EXPECTED[engine]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def unchanged(engine, tmp_path_factory, postgres):
    """For the tests that only read."""
    async with upgraded(engine, tmp_path_factory.mktemp(engine), postgres) as log:
        yield log


@pytest_asyncio.fixture(loop_scope="module")
async def log(engine, tmp_path, postgres):
    async with upgraded(engine, tmp_path, postgres) as log:
        yield log


def as_released(value, released):
    """`value` without the fields that came after the release, at any depth."""
    if isinstance(value, dict) and isinstance(released, dict):
        return {name: as_released(value[name], released[name]) for name in released if name in value}
    if isinstance(value, list) and isinstance(released, list) and len(value) == len(released):
        return list(map(as_released, value, released))
    return release.abridged(value)


def in_any_order(rows, columns):
    return sorted((release.abridged({name: row[name] for name in columns}) for row in rows), key=json.dumps)


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def released_head(expected):
    return expected["verify"].splitlines()[-1]


async def found(log, phrase):
    return [row["id"] for row in await log.rows("logs", "--all", "--text", phrase)]


async def request_row(log, request_id):
    [row] = await log.rows("sql", f"SELECT * FROM requests WHERE id = '{request_id}'")
    return row


async def test_its_file_and_managed_keys_are_checked_before_the_upgrade(engine, tmp_path, postgres):
    async with restored(engine, tmp_path, postgres) as log:
        assert "7 keys in the file, 1 managed key." in await log.output("check")
        assert "from an older version" in (await log.run("logs")).stderr


@pytest.mark.parametrize("view", VIEWS)
async def test_every_view_reads_as_it_did(unchanged, expected, view):
    released, rows = expected["views"][view], await unchanged.view(view)
    columns = list(released[0])
    assert list(rows[0])[: len(columns)] == columns, "new columns go after the released ones"
    if view == "events":  # the upgrade may have added its own
        rows = [row for row in rows if row["at"] <= max(event["at"] for event in released)]
    columns = [name for name in columns if name != "message_id"]  # which holds only within one query
    assert in_any_order(rows, columns) == in_any_order(released, columns)


async def test_the_two_views_of_messages_still_join(unchanged, expected):
    joined = await unchanged.rows("sql", "SELECT * FROM request_messages JOIN distinct_messages USING (message_id)")
    columns = ("request_id", "position", "role", "text")
    assert in_any_order(joined, columns) == in_any_order(expected["views"]["messages"], columns)


async def test_the_commands_give_what_they_gave(unchanged, engine, expected):
    for command, released in expected["commands"].items():
        # A cursor is opaque, `spent` depends on the date, and the release's two engines disagreed on `preview`.
        released = without(released, "cursor", "spent", "preview")
        if command.startswith("usage"):  # it counted refused and free requests, and every other one has a price
            released = [row | {"without_cost": 0} for row in released]
        rows = await unchanged.rows(*command.split())
        for row in (*rows, *released):  # the release gave findings in no fixed order
            row.get("findings", []).sort(key=lambda finding: finding["guard"])
        if engine == "postgres" and command.startswith("export"):
            # A dump keeps no order of ends: it depends on how far the new server's transaction ids have come.
            rows, released = (sorted(lines, key=lambda line: line["id"]) for lines in (rows, released))
        assert as_released(rows, released) == released, command
    assert "No change for" in await unchanged.output("check", "--against-log")


async def test_repricing_at_the_same_prices_changes_nothing(unchanged):
    assert await unchanged.rows("usage", "--reprice") == await unchanged.rows("usage")


async def test_the_previews_on_which_both_engines_agreed_stay(unchanged, expected):
    def by_label(rows):
        return {(row["client_request_id"], row["preview"]) for row in rows}

    agreed = set.intersection(*(by_label(each["commands"]["logs --all"]) for each in EXPECTED.values()))
    assert len(agreed) > 40 and agreed <= by_label(await unchanged.rows("logs", "--all"))


async def test_it_verifies_up_to_the_head_that_the_release_gave(unchanged, expected):
    verdict = await unchanged.output("verify", "--head", released_head(expected))
    assert f"Sealed and intact: {len(expected['views']['requests'])} requests" in verdict


async def test_an_export_goes_on_from_the_releases_cursor(unchanged, engine, expected):
    lines = expected["commands"]["export"]
    if engine == "sqlite":
        later = await unchanged.rows("export", "--after", lines[20]["cursor"])
        assert [line["id"] for line in later] == [line["id"] for line in lines[21:]]
    else:  # no cursor outlasts a dump's restoration
        refused = await unchanged.run("export", "--after", lines[20]["cursor"])
        assert (refused.returncode, refused.stdout) == (1, "") and "The cursor" in refused.stderr


async def test_a_search_finds_what_it_found(log, expected):
    # Only a log of over 2,000 requests is searched through its index.
    await log.gateway.start()
    for _ in range(21):
        await asyncio.gather(*(log.gateway.chat("sk-discreet", model="unknown") for _ in range(100)))
    await log.gateway.stop()
    assert {phrase: await found(log, phrase) for phrase in expected["searches"]} == expected["searches"]


async def test_it_is_served_on(log, expected):
    gateway, ids, secrets = await log.gateway.start(), expected["ids"], expected["secrets"]

    statuses = {name: (await gateway.chat(secret)).status for name, secret in secrets.items()}
    assert statuses == {"before_rotation": 401, "rotated": 200, "revoked": 401}
    assert (await gateway.chat(secrets["rotated"], model="embed")).status == 403

    for key, user in (("sk-spender", "ann"), ("sk-lab", "ann"), ("sk-support", "bob")):
        assert refusal(await gateway.chat(key, {"X-User": user}, model="paid")) == (429, "budget_exceeded"), key
    assert not log.cloud.requests
    assert origin(await gateway.chat("sk-support", {"X-User": release.ERASED_USER}, model="paid")) == "cloud"

    for response_id, released in expected["responses"].items():
        assert as_released((await gateway.get(f"/v1/responses/{response_id}", "sk-app")).json, released) == released
    await gateway.post(
        "/v1/responses", {"model": "chat", "input": "Sure?", "previous_response_id": response_id}, "sk-app"
    )
    sent = [message["content"] for message in log.box.requests[-1].body["messages"] if message["role"] == "user"]
    assert sent == ["Remember the heron", "Which bird?", "Sure?"]

    history = json.loads((await gateway.get(f"/ui/requests/{ids['second_turn']}/request.json", "sk-ops")).body)
    turn = await gateway.chat("sk-support", {"X-User": "ann"}, messages=[*history["messages"], ANSWERED, *said("So?")])
    for label, request_id in ids.items():
        page = await gateway.get(f"/ui/requests/{request_id}", "sk-ops")
        assert page.status == (404 if label == "deleted" else 200), label

    assert await gateway.stop() == 0
    assert (await request_row(log, turn.id))["conversation_id"] == ids["first_turn"]
    await log.output("verify", "--head", released_head(expected))


async def test_erasure_and_retention_reach_it_and_it_still_verifies(log, expected):
    ids = expected["ids"]
    claude_code = ["claude_code", "older_claude_code"]
    numbered = ["numeric_user", "numeric_user_id", "numeric_user_served"]
    for user, labels in ((ACCOUNT, claude_code), (CLAUDE_CODE_USER, claude_code), ("1042", numbered), ("104", [])):
        assert {row["id"] for row in await log.rows("logs", "--user", user)} == {ids[label] for label in labels}
    for user, labels in (("ann", ["second_turn"]), (OLDER_CLAUDE_CODE_USER, claude_code), ("1042", numbered)):
        await log.output("erase", "--user", user, "--yes")
        for label in labels:
            row = await request_row(log, ids[label])
            assert (row["content_missing"], row["end_user"], row["request_json"]) == ("erased", None, None)
    assert await found(log, "Fix the build") == await found(log, "And when?") == []
    assert await found(log, "refund") == [ids["resent"]]
    await log.output("verify", "--head", released_head(expected))

    await log.prune_all("keep_bodies_days")
    assert await log.view("distinct_messages") == await found(log, "needle") == []
    assert len(await log.view("requests")) == len(expected["views"]["requests"])
    await log.output("verify", "--head", released_head(expected))

    await log.prune_all("keep_days")
    assert await log.view("requests") == await log.view("attempts") == await log.view("findings") == []
    await log.output("verify", "--head", released_head(expected))
