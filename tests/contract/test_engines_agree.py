"""The same traffic, through real gateways on SQLite and on PostgreSQL, reads the same in every view and command."""

import asyncio
import csv
import io
import json
import re
from collections import Counter
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio

from tests.support.installation import VIEWS, installed
from tests.support.varied_traffic import CLAUDE_CODE_USER, CONFIG, Traffic

pytestmark = pytest.mark.asyncio(loop_scope="module")

FLAGS = ("stream", "usage_estimated", "private", "request_masked", "reply_masked")
DURATION = re.compile(r"[\d,]+ ms|(?:(?<= yes)|(?<= no))  +[\d.]+")  # in words, or after an attempt's `private`
PORT = re.compile(r'(?<="address":"127\.0\.0\.1:)\d+')  # in a `start` event
TIME = re.compile(r"\d{4}-\d\d-\d\d([ T])\d\d:\d\d:\d\d(\.\d+)?")


class Side:
    """One engine's log. What it reads has labels for ids, and placeholders for what differs between any two runs."""

    def __init__(self, installation, traffic):
        self.installation = installation
        self.ids = traffic.ids
        self._labels = {id: f"<{label}>" for label, id in traffic.ids.items()}
        self._labels |= {id: f"<response {number}>" for number, id in enumerate(traffic.response_ids)}

    async def rows(self, *arguments):
        """An argument `<label>` stands for that request's id."""
        return self._plain(await self.installation.rows(*self._with_ids(arguments)))

    async def text(self, *arguments):
        text = self._plain(await self.installation.output(*self._with_ids(arguments)))
        return DURATION.sub("<ms>", text)

    def _with_ids(self, arguments):
        ids = {label: id for id, label in self._labels.items()}
        return [ids.get(argument, argument) for argument in arguments]

    def _plain(self, value, name=""):
        if isinstance(value, dict):
            return {name: self._plain(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        if value is not None and (name.endswith("_ms") or name == "cursor"):
            return f"<{name}>"
        if isinstance(value, str):
            for id, label in self._labels.items():
                value = value.replace(id, label)
            value = PORT.sub("<port>", value)
            return TIME.sub(lambda time: re.sub(r"\d", "0", time[0]), value)
        return value


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def sides(tmp_path_factory, postgres):
    async def served(installation):
        traffic = Traffic(installation)
        await traffic.make_keys()
        await installation.gateway.start()
        await traffic.chat("pruned", "Outlived by its row")
        await installation.prune_all("keep_bodies_days")
        await traffic.send_all()
        await traffic.chat("erased", "Forget me", key="sk-support", headers={"X-User": "cy"})
        assert await installation.gateway.stop() == 0
        await installation.output("erase", "--user", "cy", "--yes")
        return Side(installation, traffic)

    async with AsyncExitStack() as stack:
        installations = [
            await stack.enter_async_context(installed(tmp_path_factory.mktemp("log"), CONFIG, database))
            for database in ("gateway.db", postgres.create_database())
        ]
        yield await asyncio.gather(*map(served, installations))


async def rows_of_both(sides, *arguments):
    return await asyncio.gather(*(side.rows(*arguments) for side in sides))


def assert_same(in_sqlite, in_postgres):
    """Also in the order of fields, and in their types: Python takes 1, 1.0 and True for equal."""
    assert in_sqlite == in_postgres
    assert json.dumps(in_sqlite, indent=1) == json.dumps(in_postgres, indent=1)


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def in_any_order(rows):
    return sorted(rows, key=json.dumps)


@pytest.mark.parametrize("view", [*VIEWS, "tool_calls"])
async def test_a_view(sides, view):
    both = await rows_of_both(sides, "sql", f"SELECT * FROM {view}")
    assert both[0] and list(both[0][0]) == list(both[1][0])
    for row in both[0]:  # SQLite has no booleans, as the manual says
        row |= {name: bool(row[name]) for name in FLAGS if row.get(name) is not None}
    assert_same(*(in_any_order(without(rows, "message_id")) for rows in both))  # which holds only within one query


async def test_the_two_views_of_messages_join_to_the_third(sides):
    columns = "request_id, position, role, text"
    joined = f"SELECT {columns} FROM request_messages JOIN distinct_messages USING (message_id)"
    for side in sides:
        assert in_any_order(await side.rows("sql", joined)) == in_any_order(
            await side.rows("sql", f"SELECT {columns} FROM messages")
        )


FILTERS = [
    (["--all"], None),
    (["--limit", "2"], "revoked_key erased"),
    (["--key", "Zürich"], "same_name_other_key non_ascii"),
    (["--team", "research"], "team_spend rotated_key"),
    (["--user", "Åsa O'Neil"], "named_user"),
    (["--user", CLAUDE_CODE_USER], "claude_code older_claude_code"),
    (["--conversation", "ticket-881"], "tool_call tool_result"),
    (["--model", "nönesuch"], "unknown_model"),
    (["--upstream", "cloud"], "failover cached key_spend team_spend user_spend"),
    (["--tried", "box", "--upstream", "cloud"], "failover"),
    (["--guard", "addresses"], "recorded_finding two_findings"),
    (["--outcome", "error"], "failed truncated"),
    (["--outcome", "rejected", "--key", "spender"], "over_budget"),
    (["--without", "key"], "wrong_key"),
    (["--without", "model", "--without", "team"], None),
    (["--without", "upstream", "--without", "user"], None),
    (["--since", "1h", "--until", "now", "--key", "lab"], "team_spend"),
    (["--until", "1h"], ""),
    (["--text", "GRÜSSE"], "first_turn second_turn edited_turn"),
    (["--text", "退款"], "non_ascii"),
    (["--text", "after, and"], "nul"),
    (["--text", '100% "quoted" a_b \\'], "markup"),
    (["--text", "loading model"], "failover"),
    (["--text", "<truncated>"], "truncated"),
    (["--text", "Forget me"], ""),
]


@pytest.mark.parametrize(("filters", "labels"), FILTERS, ids=[" ".join(filters)[:40] for filters, _ in FILTERS])
async def test_logs(sides, filters, labels):
    both = await rows_of_both(sides, "logs", *filters)
    assert_same(*both)
    listed = [row["client_request_id"] for row in both[0]]
    assert listed if labels is None else listed == labels.split()


@pytest.mark.parametrize(
    "label",
    [
        "second_turn",
        "tool_result",
        "nul",
        "two_findings",
        "claude_code",
        "follow_up",
        "bare_prompt",
        "failover",
        "truncated",
        "blocked",
        "not_json",
        "pruned",
        "erased",
    ],
)
async def test_show(sides, label):
    assert_same(*await rows_of_both(sides, "show", f"<{label}>"))
    assert_same(*await asyncio.gather(*(side.text("show", f"<{label}>") for side in sides)))


@pytest.mark.parametrize("conversation", ["<first_turn>", "ticket-881", "<stored_response>", "<nul>"])
async def test_show_of_a_conversation(sides, conversation):
    assert_same(*await rows_of_both(sides, "show", "--conversation", conversation))
    assert_same(*await asyncio.gather(*(side.text("show", "--conversation", conversation) for side in sides)))


@pytest.mark.parametrize(
    "options",
    ["key", "team", "model", "upstream", "user", "conversation", "team --by user --by model", "key --text spend"],
)
async def test_usage(sides, options):
    both = await rows_of_both(sides, "usage", "--by", *options.split())
    assert len(both[0]) > 1
    assert_same(*both)


@pytest.mark.parametrize(("period", "length"), [("month", 7), ("day", 10), ("hour", 13)])
async def test_usage_over_time(sides, period, length):
    """Each is held to its own rows, since an hour may end between one gateway's request and the other's."""
    for side in sides:
        rows = await side.installation.rows("usage", "--by", period)
        starts = [row["started_at"] for row in await side.installation.rows("logs", "--all")]
        assert {row[period][:length]: row["requests"] for row in rows} == Counter(start[:length] for start in starts)


@pytest.mark.parametrize("options", ["", "--no-bodies", "--guard plans"])
async def test_export(sides, options):
    both = await rows_of_both(sides, "export", *options.split())
    assert both[0]
    assert_same(*both)


async def test_check_against_log(sides):
    changed = CONFIG.replace("    private: true\n", "").replace("{name: app,", "{allow: [chat], name: app,")
    changed = changed.replace("guards:\n", "guards:\n  - {name: weather, pattern: 'raining|drizzle', action: block}\n")
    for side in sides:
        (side.installation.folder / "changed.yaml").write_text(changed)
    both = await asyncio.gather(*(side.text("check", "--config", "changed.yaml", "--against-log") for side in sides))
    assert "Would be refused" in both[0] and "not private" in both[0] and "weather" in both[0]
    assert_same(*both)


async def test_key_list(sides):
    both = await rows_of_both(sides, "key", "list")
    assert {row["name"]: row["state"] for row in both[0]}.items() >= {("rotated", "active"), ("revoked", "revoked")}
    assert_same(*both)


async def test_sql_as_csv(sides):
    query = "SELECT role, text, count(*) AS uses, sum(position) AS places FROM messages GROUP BY 1, 2"
    both = await asyncio.gather(*(side.text("sql", query, "--format", "csv") for side in sides))
    assert_same(*(sorted(csv.reader(io.StringIO(text))) for text in both))
