"""What every store must do, run against SQLite and a real PostgreSQL."""

import asyncio
import json

import pytest

from gateway.audit.body import Body
from gateway.audit.events import Event
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.overview import overview
from gateway.audit.reading.requests import InvalidCursor, request_content, request_detail, request_page
from gateway.audit.reading.routing_history import Destination, routing_history
from gateway.audit.reading.usage import report
from gateway.audit.record import COLUMNS, AttemptRecord, Record
from gateway.audit.runs import close_dead_runs
from gateway.audit.spend import Spend, first_counted_day, spend_of, spend_since
from gateway.audit.upkeep.erasure import Subject, erase, requests_of
from gateway.audit.upkeep.retention import prune
from gateway.audit.upkeep.tidying import tidy
from gateway.audit.writer import Writer
from gateway.config.schema import Audit
from gateway.core.account import Account, user_digest
from gateway.keys.store import key_activity
from tests.support.audit_log import record, today
from tests.support.stores import AnyLog, following

ANN = Account("key", "app", user_digest("ann"))


@pytest.fixture
async def both(tmp_path, postgres_url):
    logs = [await AnyLog(location).open() for location in (tmp_path / "gateway.db", postgres_url)]
    yield logs
    for each in logs:
        await each.close()


def running(*texts, **fields):
    attempt = AttemptRecord("gpu", "llama", True, prompt_tokens=7, cost=0.25)
    return record(*texts, outcome="running", attempts=[attempt], **fields)


def end(started, cost=1.0):
    started.outcome = started.attempts[-1].outcome = "ok"
    started.cost = started.attempts[-1].cost = cost
    return started


async def found(log, **filters):
    return [row["id"] for row in (await log.read(request_page, Filters(**filters), 1000)).rows]


async def spent(log):
    return {account: cost for _, account, cost in await log.read(spend_since, first_counted_day())}


def varied_records():
    parts = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}], "seed": 2**70, "models": ["spare", 1]}
    failed = AttemptRecord("cloud", "big", False, outcome="failed", error="Refused", error_detail="No", changes='["n"]')
    prompt = {"model": "chat", "prompt": "Once"}
    completion = record(reply="", prompt_tokens=3, completion_tokens=4, usage_estimated=True, stream=True)
    completion.body = Body(prompt, ("prompt",))
    completion.body.set_conversation(["Once"], prompt)
    completion.reply_json = b'{"choices":[{"text":" upon"}]}'
    records = [
        record("Hello", {"role": "user", "content": parts}, extra=tools, team="lab", cost=0.5, first_token_ms=20.5),
        record("Hello", outcome="failed", status=502, error="All failed", error_detail="No", attempts=[failed]),
        record({"role": "assistant", "content": None, "tool_calls": []}, end_user="ann", user_budgets=(ANN,), cost=2.0),
        record("Old é😀\\u0000 and \0", days_ago=0.5, key_name="batch", first_token_ms=1.0),
        completion,
        Record("/v1/messages", outcome="rejected", status=401, error="No key"),
    ]
    for number, each in enumerate(records):
        each.id, each.started_at = f"req_{number}", each.started_at[:13] + f":00:0{number}.000000"
        for attempt in each.attempts:
            attempt.started_at = each.started_at
    return records


async def everything_read(log):
    ids = await found(log)
    figures = await log.read(overview, 86400, 86400)
    sums = {name: value for name, value in figures.total.items() if name != "since"}
    return {
        "page": await log.read(request_page, Filters(), 100),
        "details": [await log.read(request_detail, id) for id in ids],
        "content": [
            await log.read(request_content, id, name) for id in ids for name in ("request_json", "response_json")
        ],
        "totals": [
            (await log.read(report, Filters(), [by])).groups for by in ("key", "team", "user", "upstream", "hour")
        ],
        "overview": (sums, [bucket["requests"] for bucket in figures.buckets], figures.rankings),
        "routed": sorted(await log.read(routing_history), key=lambda group: group.latest_id),
        "keys": await log.read(key_activity),
        "spend": [await log.read(spend_of, account, first_counted_day()) for account in (ANN, Account("team", "lab"))],
    }


async def test_a_tie_in_a_ranking_goes_by_name_whoever_came_first(log):
    names = ["busy", "b", "a", "busy", "Z", None]
    await log.write(*(record("Hello", key_name=name, days_ago=5 - day) for day, name in enumerate(names)))
    figures = await log.read(overview, 7 * 86400, 86400)
    assert [row["name"] for row in figures.rankings["key"]] == ["busy", None, "Z", "a", "b"]


async def test_every_read_gives_the_same_in_both(both):
    rules = Event("2020-01-01 00:00:00.000000", "rules", {"upstreams": []})
    for log in both:
        await log.write(*varied_records(), events=[rules])
    in_sqlite, in_postgres = [await everything_read(log) for log in both]
    assert len(in_sqlite["details"]) == 6
    assert in_sqlite["routed"][0][:6] == (
        '{"upstreams":[]}',
        "app",
        "lab",
        "chat",
        ["spare"],
        Destination("gpu", "llama", True),
    )
    for name, value in in_sqlite.items():
        assert in_postgres[name] == value, name


async def test_the_views_have_the_same_columns(both):
    sqlite, postgres = both
    for view in ("requests", "attempts", "messages", "events"):
        columns = f"SELECT column_name FROM information_schema.columns WHERE table_name = '{view}'"
        assert postgres.query(f"{columns} ORDER BY ordinal_position") == sqlite.query(
            f"SELECT name FROM pragma_table_info('{view}')"
        )


async def test_the_records_columns_are_those_of_the_view(log):
    added = await log.add("Hello")
    content = ("response_text", "request_json", "response_json")
    assert tuple(name for name in (await log.read(request_detail, added.id)).request if name not in content) == COLUMNS


async def test_a_request_is_there_before_its_end_and_charged_once(log):
    started = running("Hello", team="lab", end_user="ann", user_budgets=(ANN,))
    await log.write(started)
    assert log.query("SELECT outcome, cost, response_text FROM requests") == [("running", None, None)]
    assert log.query("SELECT upstream, outcome FROM attempts") == [("gpu", "running")]
    await log.write(end(started))
    started.outcome = "cancelled"  # the client failed to take the last bytes
    await log.write(started)
    assert log.query("SELECT outcome, cost, response_text FROM requests") == [("cancelled", 1.0, "Fine.")]
    assert await spent(log) == {Account("key", "app"): 1.0, Account("team", "lab"): 1.0, ANN: 1.0}


async def test_a_message_is_stored_once_whichever_gateway_sends_it(log):
    other = await AnyLog(log.location).open("other")
    await log.write(record("a", "b"), record("b", "b"))
    await other.add("a", "b", "c")
    last = await log.add("c", "a")
    await other.close()
    assert log.query("SELECT count(*) FROM piece") == [(3,)]
    assert [message["text"] for message in (await log.read(request_detail, last.id)).messages] == ["c", "a"]


async def test_nul_is_kept_and_hides_nothing(log):
    text = "before\0after \\u0000"
    added = await log.add(text, reply=text, model="a\0b", end_user="c\0d", error="e\0", error_detail="f\0")
    detail = await log.read(request_detail, added.id)
    assert json.loads(detail.request["request_json"]) == {
        "messages": [{"role": "user", "content": text}],
        "model": "a\0b",
    }
    assert detail.messages[0]["json"]["content"] == detail.reply["choices"][0]["message"]["content"] == text
    assert detail.messages[0]["text"] == detail.request["response_text"] == "before\u2400after \\u0000"
    assert await found(log, model="a\0b", user="c\0d", text="e\0after") == [added.id]
    assert await log.read(requests_of, Subject("user", "c\0d")) == [added.seq]


async def test_search_finds_what_was_said_in_any_case(log):
    call = {"id": "call_9", "type": "function", "function": {"arguments": json.dumps({"city": "Zürich 😀\nOld town"})}}
    in_call = await log.add({"role": "assistant", "tool_calls": [call]})
    in_reply = await log.add("Hello", reply="100% ÉTÉ_x")
    many = [record(f"Common {number}") for number in range(210)]
    await log.write(*many)
    assert await found(log, text="ZÜRICH 😀\nold") == [in_call.id]
    assert await found(log, text="0% été_") == [in_reply.id]
    assert len(await found(log, text="common")) == 210
    for text in ("assistant", "call_9", "chatcmpl", "1%x", "'; --"):
        assert await found(log, text=text) == []


async def test_pages_and_filters(log):
    records = [record("a", days_ago=5 - day, key_name=f"key{day % 2}") for day in range(5)]
    await log.write(*records)
    ids = [each.id for each in reversed(records)]
    first = await log.read(request_page, Filters(), 3)
    second = await log.read(request_page, Filters(), 3, first.cursor)
    assert ([row["id"] for row in first.rows + second.rows], second.cursor) == (ids, None)
    assert await found(log, since=records[1].started_at, until=records[3].started_at) == ids[2:4]
    assert await found(log, key="key1", outcome="ok", upstream="gpu") == ids[1::2]
    assert (await log.read(request_detail, "none"), await log.read(request_content, "none", "request_json")) == (
        None,
        None,
    )
    with pytest.raises(InvalidCursor):
        await log.read(request_page, Filters(), 3, "x")


async def test_follow_gives_each_request_once_when_it_has_ended(log):
    earlier, slow = await log.add("Wanted"), running("Wanted")
    await log.write(slow)
    async with following(log, Filters(text="wanted"), 10) as next_ids:
        assert await next_ids() == [earlier.id]
        await log.add("Other")
        quick = await log.add("Wanted")
        assert await next_ids() == [quick.id]
        await log.write(quick, end(slow))
        assert await next_ids() == [slow.id]


async def test_an_interrupted_request_has_the_cost_source_of_its_last_attempt_with_a_cost(log):
    attempts = [
        AttemptRecord("router", "big", False, outcome="truncated", cost=0.5, cost_source="reported"),
        AttemptRecord("cloud", "big", False, outcome="truncated", cost=0.25, cost_source="catalogue"),
        AttemptRecord("gpu", "llama", True),
    ]
    other = await AnyLog(log.location).open("other")
    await other.write(*(record("Hi", outcome="running", attempts=some) for some in (attempts, attempts[2:])))
    await other.close()
    await log.maintain(close_dead_runs)
    assert log.query("SELECT cost, cost_source FROM requests ORDER BY id") == [(0.75, "catalogue"), (None, None)]


async def test_a_stopped_gateways_requests_are_interrupted_and_charged(log):
    other = await AnyLog(log.location).open("other")
    await other.write(running("Dead", end_user="ann", user_budgets=(ANN,)))
    await log.write(running("Alive"))
    await other.close()
    await log.maintain(close_dead_runs)
    assert log.query("SELECT node, outcome, upstream, prompt_tokens, cost FROM requests ORDER BY id") == [
        ("other", "interrupted", "gpu", 7, 0.25),
        ("test", "running", None, None, None),
    ]
    assert log.query("SELECT outcome FROM attempts ORDER BY request_id") == [("interrupted",), ("running",)]
    assert list(await log.read(spend_since, today())) == [
        Spend(today(), Account("key", "app"), 0.25),
        Spend(today(), ANN, 0.25),
    ]


async def test_erasure_takes_content_and_leaves_the_rows(log):
    theirs = {"end_user": "ann", "user_budgets": (ANN,)}
    await log.add("Shared", "Secret", error="Refused", error_detail="Secret", cost=1.0, **theirs)
    unfinished = running("Secret too", **theirs)
    unfinished.attempts[0].changes = '["messages.secret"]'
    await log.write(unfinished, record("Shared", end_user="bob"))
    erased = await log.maintain(erase, Subject("user", "ann"), "operator", 5)
    assert erased[:4] == (2, 2, 1, True)
    await log.write(end(unfinished))
    assert log.query("SELECT end_user, client_ip, error, response_text, cost FROM requests ORDER BY id") == [
        (None, None, "Refused", None, 1.0),
        (None, None, None, None, 1.0),
        ("bob", "127.0.0.1", None, "Fine.", None),
    ]
    assert (await log.read(request_detail, unfinished.id)).attempts[0]["changes"] == '["messages.*"]'
    assert log.query("SELECT count(*) FROM piece") == [(1,)]
    assert await spent(log) == {Account("key", "app"): 2.0}
    ((detail,),) = log.query("SELECT detail FROM events WHERE kind = 'erase'")
    assert json.loads(detail) == {
        "by": "user",
        "requests": 2,
        "messages_erased": 2,
        "messages_kept": 1,
        "complete": True,
    }
    # The gateway had remembered this message's id.
    again = await log.add("Secret")
    assert (await log.read(request_detail, again.id)).messages[0]["text"] == "Secret"


async def test_postgresqls_statistics_keep_no_sample_of_what_is_erased(postgres_url):
    log = await AnyLog(postgres_url).open()
    for name in ("SECRET-1", "SECRET-2"):
        await log.add(name, reply=name, end_user=name, cache_digest=name, provider_ids=((name.encode(), "gpu"),))
    await log.close()
    log.change("ANALYZE")
    samples = str(log.query("SELECT most_common_vals::text, histogram_bounds::text FROM pg_stats"))
    assert "llama" in samples and "SECRET" not in samples and b"SECRET".hex() not in samples


async def test_an_erasure_reaches_the_ids_that_a_request_without_content_has_yet_to_get(log):
    request = record("Hello", end_user="ann", outcome="running")
    request.body, request.keeps_content, request.content_missing = None, False, "not_kept"
    await log.write(request)
    await log.maintain(erase, Subject("user", "ann"), "operator", 5)
    request.outcome, request.provider_ids = "ok", ((b"file", "gpu"),)
    await log.write(request)
    assert log.query("SELECT outcome, content_missing FROM request") == [("ok", "erased")]
    assert log.query("SELECT count(*) FROM provider_id") == [(0,)]


async def test_erasing_a_key_reaches_its_users_spend_in_its_team(log):
    ann, bob = (Account("team", "lab", user_digest(name)) for name in ("ann", "bob"))
    await log.add("a", team="lab", end_user="ann", user_budgets=(ANN, ann), cost=1.0)
    await log.add("b", key_name="other", team="lab", end_user="bob", user_budgets=(bob,), cost=1.0)
    await log.maintain(erase, Subject("key", "app"), "operator", 5)
    assert [account for account in await spent(log) if account.user] == [bob]


async def test_retention_keeps_spend_and_last_use(log):
    old = [
        record("Shared", f"Old {n}", days_ago=40, key_name="idle", cost=1.0, user_budgets=(ANN,)) for n in range(510)
    ]
    await log.write(*old, running("Still running", days_ago=40), record("Middle", days_ago=10), record("Shared"))
    assert (await log.maintain(prune, Audit(keep_days=30, keep_bodies_days=7), "operator"))[:2] == (510, 1)
    await log.maintain(tidy)
    assert log.query("SELECT text FROM messages ORDER BY 1") == [("Shared",), ("Still running",)]
    assert log.query("SELECT (SELECT count(*) FROM piece) AS a, (SELECT count(*) FROM attempt) AS b") == [(2, 3)]
    assert (await log.read(key_activity))["idle"].last_used == old[-1].started_at
    assert await log.read(spend_of, Account("key", "idle"), "2000-01-01") == [(old[0].started_at[:10], 510)]
    assert await log.read(spend_of, ANN, "2000-01-01") == []
    ((detail,),) = log.query("SELECT detail FROM events WHERE kind = 'prune'")
    assert json.loads(detail) == {"requests": 510, "bodies": 1, "keep_days": 30, "keep_bodies_days": 7}


async def test_erasing_beside_a_gateway_that_resends_the_messages_breaks_no_body(log):
    async def erase_often():
        for _ in range(5):
            await log.maintain(erase, Subject("key", "app"), "operator", 5)

    erasing, kept = asyncio.create_task(erase_often()), 0
    while not erasing.done():
        kept += 1
        await log.add(f"Text {kept}")
        await asyncio.sleep(0.01)
        await log.add(f"Text {kept}", f"Text {kept // 2}", key_name="kept")
    await erasing
    joined = "SELECT count(*) FROM messages JOIN requests ON id = request_id WHERE key_name = 'kept'"
    assert log.query(joined) == [(2 * kept,)]


async def test_one_bad_value_does_not_lose_its_batch(log):
    writer, log.committer = Writer(log.committer), None
    too_large = Record("/c", outcome="ok", prompt_tokens=2**70)
    records = [Record("/a"), Record("/b", model="\ud800"), too_large, Record("/d")]
    assert await asyncio.gather(*map(writer.commit, records)) == [True, False, False, True]
    assert (writer.failure, writer.unrecorded_total) == (None, 2)
    await writer.close(is_complete=False)


async def test_the_commands(log):
    added = await log.add("Hello", cost=0.5, end_user="ann")
    (listed,) = await log.rows("logs")
    assert (listed["started_at"], listed["stream"], listed["preview"]) == (added.started_at, 0, "Hello")
    assert "Fine." in (await log.run("show", "last")).stdout
    assert (await log.rows("usage", "--by", "day"))[0].items() >= {"day": today(), "cost": 0.5}.items()
    query = "SELECT started_at, count(*) AS n, avg(status) AS mean FROM requests GROUP BY 1"
    assert await log.rows("sql", query) == [{"started_at": added.started_at, "n": 1, "mean": 200}]
    assert "Erased 1 request and 1 message" in (await log.run("erase", "--user", "ann", "--yes")).stdout


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM request", "DELETE FROM request RETURNING id", "COMMIT; DELETE FROM request", "DROP VIEW requests"],
)
async def test_sql_writes_nothing(log, statement):
    await log.add("Hello")
    await log.run("sql", statement, succeeds=False)
    assert log.query("SELECT count(*) FROM requests") == [(1,)]
