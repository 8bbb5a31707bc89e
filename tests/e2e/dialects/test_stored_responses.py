"""`previous_response_id`, `item_reference` and `GET /v1/responses/{id}`, on both stores."""

import asyncio
import json
import re
import signal

import agents
import openai
import pytest

from gateway.audit.reading.requests import request_detail
from gateway.audit.upkeep.erasure import Subject, erase
from gateway.dialects.responses.dialect import Responses
from testbed.harness import ROOT, until
from testbed.postgres import running_postgres
from testbed.scripted import ANSWER, CUT, ENDING, ROLE, chunk, completion, reply, sse, text
from tests.support import schemas
from tests.support.dialect_checks import WEATHER, call, dropped_by, events_of, response_of, streamed
from tests.support.stores import AnyLog

KEYS = [{"name": name, "key": f"sk-{name}"} for name in ("app", "other")]
KEYS.append({"name": "quiet", "key": "sk-quiet", "bodies": False})
KEYS.append({"name": "webui", "key": "sk-webui", "user_header": "X-User"})
TOOLS = [
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "weather", "parameters": WEATHER}]},
]


@pytest.fixture
def start(start_gateway, log):
    async def start(*upstreams, **settings):
        return await start_gateway(*upstreams, keys=KEYS, audit={"database": str(log.location)}, **settings)

    return start


async def ask(gateway, input="Hello", key="sk-app", **fields):
    return await gateway.post("/v1/responses", {"model": "chat", "input": input} | fields, key)


async def made(gateway, input="Hello", **fields):
    answer = await ask(gateway, input, **fields)
    assert answer.status == 200, answer.body
    return events_of(answer.body)[-1]["response"] if fields.get("stream") else answer.json


async def retrieved(gateway, response, key="sk-app"):
    return await gateway.get(f"/v1/responses/{response['id']}", key)


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def last_sent(upstream):
    return upstream.requests[-1].body["messages"]


def said(upstream):
    return [message["content"] for message in last_sent(upstream)]


async def assert_not_found(gateway, response, key="sk-app"):
    id, item_id = response["id"], response["output"][0]["id"]
    answers = [
        await ask(gateway, key=key, previous_response_id=id),
        await ask(gateway, references(response), key),
        await retrieved(gateway, response, key),
    ]
    errors = [answer.json["error"] for answer in answers]
    assert [answer.status for answer in answers] == [400, 404, 404]
    assert {error["type"] for error in errors} == {"invalid_request_error"}
    assert [(error["code"], error["param"], error["message"].partition(" not found.")[0]) for error in errors] == [
        ("previous_response_not_found", "previous_response_id", f"Previous response with id '{id}'"),
        (None, "input", f"Item with id '{item_id}'"),
        (None, None, f"Response with id '{id}'"),
    ]


async def test_a_conversation_is_the_same_however_it_is_continued(start, scripted, log):
    upstream = await scripted()
    gateway = await start(upstream.config())
    calls = [call(0, '{"city":"Oslo"}', "sky__weather"), call(1, '{"input":"+x"}', "patch")]
    for each in calls:
        each["tool_calls"][0]["id"] = "functions.tool:0"
    words = {"reasoning_content": "Hm.", "content": "Nul\0 é", "refusal": "No"}
    whole = completion(words | {"tool_calls": [each["tool_calls"][0] for each in calls]})
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    opening = [{"role": "developer", "content": "Kept.\n\nAll of it."}, {"role": "user", "content": [image]}]

    for is_stream, behaviour in ((False, reply(whole)), (True, streamed(words, *calls))):
        upstream.script = [behaviour]
        first = await made(gateway, opening, instructions="Once.", tools=TOOLS, stream=is_stream, metadata={"a": "b"})
        again = (await retrieved(gateway, first)).json
        schemas.validate("Response", again)
        assert again | {"completed_at": 0} == first | {"completed_at": 0}
        assert abs(again["completed_at"] - first["completed_at"]) <= 1 and first["store"] is True

        results = [
            {"type": "function_call_output", "call_id": item["call_id"], "output": [image]}
            for item in first["output"][3:]
        ]
        second = await made(gateway, results, previous_response_id=first["id"], instructions="Twice.")
        continued = last_sent(upstream)
        assert continued[0]["content"] == "Twice.\n\nKept.\n\nAll of it."
        assert continued[3]["tool_call_id"] == continued[2]["tool_calls"][0]["id"] == "functions.tool:0"
        for earlier in (references(first), first["output"]):
            await made(gateway, opening + earlier + results, instructions="Twice.")
            assert last_sent(upstream) == continued

        third = await ask(gateway, "More", previous_response_id=second["id"])
        assert last_sent(upstream)[1:-2] == continued[1:]
        assert said(upstream)[:1] + said(upstream)[-2:] == ["Kept.\n\nAll of it.", ANSWER, "More"]
        assert (await retrieved(gateway, third.json)).json["previous_response_id"] == second["id"]
        detail = await log.read(request_detail, third.id)
        assert [message["json"] for message in detail.messages] == last_sent(upstream)
        sent = {"model": "chat", "input": "More", "previous_response_id": second["id"]}
        assert json.loads(detail.request["request_json"]) == sent

    assert not dropped_by(third)
    for kind in ("additional_tools", "tool_search_output"):
        words = {"role": "user", "content": '\0 {"type":"additional_tools"}'}
        declaring = await made(gateway, [words, {"tools": TOOLS, "type": kind}])
        assert dropped_by(await ask(gateway, previous_response_id=declaring["id"])) == {f"previous_response_id.{kind}"}

    pieces = [json.dumps(json.loads(piece), sort_keys=True) for (piece,) in log.query("SELECT json FROM piece")]
    assert len(pieces) == len(set(pieces))

    # Another node, and then the same one after a crash.
    other = await start(upstream.config(), node="other")
    await gateway.stop(signal.SIGKILL)
    for node in (other, await gateway.start()):
        await made(node, "Last", previous_response_id=third.json["id"])
        assert said(upstream)[-3:] == ["More", ANSWER, "Last"]


async def test_what_is_not_found(start, scripted, log):
    upstream = await scripted()
    gateway = await start(upstream.config())
    kept = await ask(gateway)
    await assert_not_found(gateway, kept.json, "sk-other")
    assert (await retrieved(gateway, kept.json, None)).status == 401
    assert (await gateway.get(f"/v1/responses/{kept.json['id']}?stream=true", "sk-app")).status == 400
    await assert_not_found(gateway, {"id": f"resp_{kept.id}", "output": [{"id": f"msg_{kept.id}_0"}]})  # the release's
    assert (await ask(gateway, [{"id": kept.json["output"][0]["id"][:-1] + "99"}])).status == 404
    assert (await gateway.get("/v1/responses/%ff%00", "sk-app")).status == 404

    unstored = await ask(gateway, "Still logged", store=False, previous_response_id=kept.json["id"])
    await assert_not_found(gateway, unstored.json)
    detail = await log.read(request_detail, unstored.id)
    assert (len(detail.messages), detail.request["response_text"], unstored.json["store"]) == (3, ANSWER, False)

    quiet = await ask(gateway, key="sk-quiet", store=True)
    assert (quiet.json["store"], dropped_by(quiet)) == (False, {"store"})
    await assert_not_found(gateway, quiet.json, "sk-quiet")

    await log.maintain(erase, Subject("request", kept.id), "test", 10)
    await assert_not_found(gateway, kept.json)
    later = await made(gateway, "Last", previous_response_id=(await made(gateway))["id"])

    config = gateway.config
    await gateway.reload(config | {"responses": {"store": False}})
    await assert_not_found(gateway, later)
    made_while_off = await made(gateway)
    await gateway.reload(config)
    await assert_not_found(gateway, made_while_off)
    assert (await retrieved(gateway, later)).status == 200

    metrics = (await gateway.get("/metrics", "sk-app")).body.decode()
    await gateway.stop()
    told = gateway.log + metrics + str(log.query("SELECT error, response_digest FROM request"))
    assert "The previous response was not found" in gateway.log
    assert not any(response["id"][-32:] in told for response in (kept.json, later, quiet.json))

    log.change("UPDATE request SET started_at = '2020-01-01 00:00:00.000000'")
    gateway.write_config(config | {"audit": config["audit"] | {"keep_bodies_days": 1}})
    await gateway.start()
    await until(lambda: not log.query("SELECT 1 FROM body"))
    await assert_not_found(gateway, later)


async def test_an_erased_turn_is_not_sent_again(start, scripted, log):
    upstream = await scripted()
    gateway = await start(upstream.config())
    before = await made(gateway, "Before")
    erased = await ask(gateway, "Secret", previous_response_id=before["id"])
    second = await made(gateway, "Second", previous_response_id=erased.json["id"])
    third = await made(gateway, "Third", previous_response_id=second["id"])
    quoting = await made(gateway, [*references(erased.json), {"role": "user", "content": "Why?"}])
    branch = await made(gateway, "Branch", previous_response_id=before["id"])
    await log.maintain(erase, Subject("request", erased.id), "test", 10)
    for response in (second, third, quoting):
        refused = await ask(gateway, previous_response_id=response["id"])
        assert refused.json["error"]["code"] == "previous_response_not_found"
        assert (await retrieved(gateway, response)).status == 200
    await made(gateway, "Last", previous_response_id=branch["id"])
    assert said(upstream) == ["Before", ANSWER, "Branch", ANSWER, "Last"]


async def test_an_erased_turn_is_followed_across_a_persons_keys(start, scripted, log):
    gateway = await start((await scripted()).config())
    erased = await ask(gateway, "Secret")
    second = await ask(gateway, "Second", previous_response_id=erased.json["id"])
    await gateway.stop()
    log.change("UPDATE request SET end_user = 'ann', key_name = 'sso.' || seq")
    await log.maintain(erase, Subject("request", erased.id), "test", 10)
    assert log.query("SELECT holds_erased IS NOT NULL FROM request ORDER BY seq") == [(True,), (True,)]
    ((detail,),) = log.query("SELECT detail FROM events WHERE kind = 'erase'")
    assert json.loads(detail)["later_responses"] == [second.id]


async def test_nor_is_one_that_an_earlier_version_erased(start, scripted, log):
    upstream = await scripted()
    gateway = await start(upstream.config())
    erased = await ask(gateway, "Secret")
    later = await made(gateway, "Later", previous_response_id=erased.json["id"])
    await log.maintain(erase, Subject("request", erased.id), "test", 10)
    await gateway.stop()
    log.change("UPDATE request SET holds_erased = NULL")
    gateway = await start(upstream.config())
    await until(lambda: len(log.query("SELECT 1 FROM request WHERE holds_erased")) == 2)
    refused = await ask(gateway, previous_response_id=later["id"])
    assert refused.json["error"]["code"] == "previous_response_not_found"


async def test_long_ids_that_start_alike_are_two_users(start, scripted, log):
    gateway = await start((await scripted()).config())
    ann, bob = ("x" * 300 + name for name in ("ann", "bob"))
    anns, _ = await made(gateway, user=ann), await made(gateway, user=bob)
    assert (await ask(gateway, user=bob, previous_response_id=anns["id"])).status == 400
    older = await ask(gateway, user=ann, previous_response_id=anns["id"])
    log.change(f"UPDATE request SET end_user = substr(end_user, 1, 256) WHERE id = '{older.id}'")
    assert (await ask(gateway, user=ann, previous_response_id=older.json["id"])).status == 200
    assert (await log.maintain(erase, Subject("user", ann), "test", 10)).requests == 3
    ((as_logged,),) = log.query("SELECT DISTINCT end_user FROM requests WHERE end_user IS NOT NULL")
    assert (await log.maintain(erase, Subject("user", as_logged), "test", 10)).requests == 2


async def test_a_response_is_its_end_users(start, scripted):
    gateway = await start((await scripted()).config())

    async def uses(response, key, headers=None, **fields):
        ways = [{"input": "More", "previous_response_id": response["id"]}, {"input": references(response)}]
        answers = [await gateway.post("/v1/responses", {"model": "chat"} | way | fields, key, headers) for way in ways]
        answers.append(await gateway.get(f"/v1/responses/{response['id']}", key, headers))
        return [answer.status for answer in answers]

    anns = (await gateway.post("/v1/responses", {"model": "chat", "input": "Hi"}, "sk-webui", {"X-User": "ann"})).json
    assert await uses(anns, "sk-webui", {"X-User": "ann"}) == [200, 200, 200]
    assert await uses(anns, "sk-webui", {"X-User": "bob"}) == await uses(anns, "sk-webui") == [400, 404, 404]
    assert await uses(await made(gateway, key="sk-webui"), "sk-webui", {"X-User": "bob"}) == [400, 404, 404]
    anns = await made(gateway, user="ann")
    assert await uses(anns, "sk-app", user="bob") == [400, 404, 200]  # a GET names nobody
    assert await uses(anns, "sk-app") == await uses(await made(gateway), "sk-app", user="bob") == [200, 200, 200]


async def test_guards_and_limits_see_the_history(start, scripted, log):
    cloud, home = await scripted(), await scripted()
    guard = {"name": "project", "pattern": r"PROJ-\d{4}", "action": "keep_private"}
    gateway = await start(
        cloud.config("cloud", private=False),
        home.config("home", private=True),
        guards=[guard],
        limits={"max_body_mb": 1, "max_messages": 300},
    )
    home.script = [reply(completion({"content": "Noted"})), reply(completion({"content": "It is PROJ-1234"}))]
    first = await made(gateway, "PROJ-1234")
    second = await made(gateway, "Which?", previous_response_id=first["id"])
    await made(gateway, references(second))
    assert (len(home.requests), cloud.requests) == (3, [])

    cloud.script = [reply(completion({"content": "x" * 400_000}))]
    long = await made(gateway)
    await made(gateway, references(long) * 2)
    longer = await made(gateway, "y" * 400_000, previous_response_id=long["id"])
    for answer in (
        await ask(gateway, references(long) * 3),
        await ask(gateway, "z" * 400_000, previous_response_id=longer["id"]),
    ):
        assert (answer.status, answer.json["error"]["code"]) == (413, "request_too_large")

    many = await made(gateway, [{"role": "user", "content": str(number)} for number in range(298)])
    full = await made(gateway, previous_response_id=many["id"])
    assert said(cloud) == [*map(str, range(298)), ANSWER, "Hello"]
    assert (await ask(gateway, previous_response_id=full["id"])).json["error"]["code"] == "too_many_messages"


async def test_streams_that_are_divided_cut_resumed_or_running(start, scripted):
    upstream = await scripted()
    gateway = await start(upstream.config(capabilities={"prefill": True}), routing={"cooldown": 0})
    upstream.script = [streamed({"content": "One"}, {"reasoning": "Hm."}, {"content": "Two"})]
    divided = await made(gateway, stream=True)
    for wanted, expected in ((slice(None), "One\nTwo"), (slice(2, 3), "Two")):
        await made(gateway, [*references(divided)[wanted], {"role": "user", "content": "On"}])
        assert said(upstream) == [expected, "On"]
    joined = (await retrieved(gateway, divided)).json["output"]
    assert [item["id"] for item in joined] == [item["id"] for item in divided["output"][1::-1]]

    upstream.script = [sse(ROLE, text("Hel"), 0.05, CUT), streamed({"content": "lo"})]
    resumed = response_of(events_of((await ask(gateway, stream=True)).body))
    assert resumed["output"][0]["content"][0]["text"] == "Hello"
    assert (await retrieved(gateway, resumed)).json["output"] == resumed["output"]

    gate = asyncio.Event()
    upstream.script = [sse(ROLE, text("Hel"), gate, *ENDING)]
    async with gateway.open("/v1/responses", {"model": "chat", "input": "Hi", "stream": True}, "sk-app") as stream:
        running = json.loads((await stream.content.readuntil(b"\n\n")).partition(b"data: ")[2])["response"]
        assert (await retrieved(gateway, running)).json == running
        assert (await ask(gateway, previous_response_id=running["id"])).status == 400
        await gateway.post(f"/v1/requests/{stream.headers['x-request-id']}/cancel", key="sk-app")
        await stream.read()
    assert (await retrieved(gateway, running)).json["status"] == "cancelled"

    await gateway.reload(gateway.config | {"routing": {"resume": "never", "cooldown": 0}})
    upstream.script = [sse(ROLE, text("Hel"), chunk(call(0, "{", "weather")), chunk(call(1, "{}", "time")), 0.05, CUT)]
    cut = await made(gateway, stream=True)
    again = (await retrieved(gateway, cut)).json
    schemas.validate("Response", again)
    assert (again["status"], again["output"]) == ("failed", cut["output"])
    await made(gateway, "Go on", previous_response_id=cut["id"])
    assert last_sent(upstream)[1] == {"role": "assistant", "content": "Hel"}


def test_a_call_that_is_made_again_after_a_break_has_its_logged_id():
    dialect = Responses("id")
    dialect.parse({"model": "chat", "input": "Hello"}, list)
    calls = call(0, "{}", "weather")["tool_calls"] + call(1, "{}", "time")["tool_calls"]
    dialect.add_delta({"tool_calls": calls})
    dialect.forget_unshown({"tool_calls": calls})
    dialect.add_delta({"tool_calls": calls[1:]})
    output = events_of(dialect.stream_end(completion({"tool_calls": calls})))[-1]["response"]["output"]
    assert [item["call_id"] for item in output] == ["call_0", "call_1"]


async def test_the_sdks_without_any_key(start_gateway, scripted):
    @agents.function_tool
    def weather(city: str) -> str:
        return f"Rain in {city}"

    upstream = await scripted(reply(completion(call(0, '{"city":"Oslo"}', "weather"))))
    gateway = await start_gateway(upstream.config())
    client = gateway.openai()
    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("chat", client)
    agent = agents.Agent(name="Forecaster", instructions="Be brief.", tools=[weather], model=model)
    first = await agents.Runner.run(agent, "Oslo?", auto_previous_response_id=True)
    second = agents.Runner.run_streamed(agent, "Thanks", previous_response_id=first.last_response_id)
    assert [event async for event in second.stream_events()]
    assert said(upstream) == ["Be brief.", "Oslo?", None, "Rain in Oslo", ANSWER, "Thanks"]

    async with client.responses.stream(model="chat", input="Bye", previous_response_id=second.last_response_id) as run:
        last = await run.get_final_response()
    assert said(upstream) == ["Oslo?", None, "Rain in Oslo", ANSWER, "Thanks", ANSWER, "Bye"]
    assert (await client.responses.retrieve(last.id)).output_text == ANSWER
    assert len(gateway.sql("SELECT * FROM conversations")) == 1
    with pytest.raises(openai.NotFoundError):
        await client.responses.retrieve("resp_1")


async def test_the_example_in_the_docs(start_gateway, scripted, monkeypatch, capsys):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(), keys=KEYS)
    monkeypatch.setenv("GATEWAY_KEY", "sk-app")
    example = re.search(
        r"## Earlier responses.*?```python\n(.*?)```", (ROOT / "docs/reference/dialects.md").read_text(), re.S
    )[1]
    names = {}
    await asyncio.to_thread(exec, example.replace("http://127.0.0.1:4000", gateway.url), names)
    names["client"].close()
    assert (capsys.readouterr().out, said(upstream)) == (f"{ANSWER}\n", ["Name a city.", ANSWER, "And another?"])


async def test_reads_share_few_connections_and_an_outage_is_no_not_found(start_gateway, scripted):
    with running_postgres() as server:
        log = AnyLog(server.create_database())
        gateway = await start_gateway((await scripted()).config(), keys=KEYS, audit={"database": log.location})
        first = await made(gateway)
        answers = await asyncio.gather(*(retrieved(gateway, first) for _ in range(40)))
        assert {answer.status for answer in answers} == {200}
        readers = "SELECT count(*) FROM pg_stat_activity WHERE query ~ '^COMMIT|FROM r[e]ply|SELECT r[e]quest_json'"
        assert 1 <= log.query(readers)[0][0] <= 4

        server.kill()
        for answer in (await retrieved(gateway, first), await ask(gateway, previous_response_id=first["id"])):
            assert (answer.status, answer.json["error"]["code"]) == (503, "audit_unavailable")
        server.start()
        assert (await retrieved(gateway, first)).status == 200
