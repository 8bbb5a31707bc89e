"""What the dashboard and `gateway show` make of real requests, on both stores."""

import asyncio
import html
import json
import re
from hashlib import sha256

import pytest
from aiohttp import web

from gateway.audit.record import AttemptRecord
from gateway.audit.upkeep.retention import prune
from gateway.config.schema import Audit
from testbed.harness import until
from testbed.scripted import ANSWER, FOREVER, after, completion, failure, reply
from tests.support.audit_log import record
from tests.support.faults import llamacpp, said
from tests.support.media import form
from tests.support.pages import link_in, markup_of, text_of, words_of


async def listed(gateway, path):
    """The ids on this page and on all older ones."""
    page = await markup_of(gateway, path)
    older = await listed(gateway, link_in(page, "Older →")) if "Older →" in page else []
    return re.findall(r'class="row" href="/ui/requests/(\w+)', page) + older


async def test_every_number_leads_to_its_rows(log, start_gateway, scripted):
    failed_over = [AttemptRecord("first", "llama", True, outcome="failed"), AttemptRecord("gpu", "llama", True)]
    await log.open()
    await log.write(
        *(record("Hi", key_name=f"busy-{n % 11}", cost=0.01) for n in range(55)),
        *(record("Hi", outcome=outcome) for outcome in ("failed", "truncated", "interrupted")),
        *(record("Hi", outcome="rejected", key_name=None, upstream=None) for _ in range(2)),
        record("Hi", outcome="failed", days_ago=2),
        spender := record("Hi", key_name="spender", cost=9, attempts=failed_over),
    )
    await log.close()
    gateway = await start_gateway((await scripted()).config(), audit={"database": str(log.location)})
    await gateway.open_dashboard()

    page = await markup_of(gateway, "/ui")
    for series, total in (("requests", 61), ("errors", 3), ("rejected", 2)):
        bars = re.findall(rf'href="([^"]*)"[^>]* UTC: {series} ([1-9]\d*)"', page)
        assert sum(int(count) for _, count in bars) == total == len(await listed(gateway, link_in(page, str(total))))
        for target, count in bars:
            assert len(await listed(gateway, html.unescape(target))) == int(count)
    assert len(await listed(gateway, link_in(page, "no upstream"))) == 2
    assert await listed(gateway, link_in(page, "spender")) == [spender.id]
    assert "and 4 more: gateway usage --by key --since 24h" in words_of(page)
    assert ">spender<" not in await markup_of(gateway, "/ui?rank=requests")

    assert len(await listed(gateway, "/ui/requests?without=key")) == 2
    assert await listed(gateway, "/ui/requests?tried=first") == [spender.id]
    assert await listed(gateway, "/ui/requests?upstream=first") == []
    assert (await markup_of(gateway, "/ui/requests")).count("Older →") == 2


async def test_a_running_request_counts_at_its_upstream_and_an_empty_model_as_none(log, start_gateway, scripted):
    upstream = await scripted(failure(500), after(FOREVER, reply(completion())))
    both = [upstream.config(name, pool="gpus") for name in ("one", "two")]
    gateway = await start_gateway(*both, audit={"database": str(log.location)})
    await gateway.open_dashboard()
    nameless = await gateway.chat(model="")
    running = asyncio.create_task(gateway.chat())
    await until(lambda: len(upstream.requests) == 2)
    first, last = [name for (name,) in log.query("SELECT upstream FROM attempts ORDER BY number")]

    page = await markup_of(gateway, "/ui")
    assert await listed(gateway, link_in(page, "no upstream")) == [nameless.id]
    assert await listed(gateway, link_in(page, "no model")) == [nameless.id]
    assert f"{last} 1 0" in words_of(page).partition("By upstream")[2]
    (row,) = await log.rows("logs", "--upstream", last)
    assert (row["outcome"], row["upstream"]) == ("running", last)
    assert await listed(gateway, f"/ui/requests?upstream={first}") == []
    assert {row["upstream"]: row["requests"] for row in await log.rows("usage", "--by", "upstream")} == {
        None: 1,
        last: 1,
    }
    running.cancel()


async def test_a_request_reads_the_same_on_its_page_and_in_show(log, start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(
        upstream.config("gpu", max_concurrency=1),
        audit={"database": str(log.location)},
        guards=[{"name": "projects", "pattern": r"PROJ-\d{4}", "action": "record"}],
    )
    await gateway.open_dashboard()

    async def expect(answer, *phrases):
        page, shown = await text_of(gateway, f"/ui/requests/{answer.id}"), (await log.run("show", answer.id)).stdout
        for told in (page, " ".join(shown.replace("│", "").split())):
            assert [phrase for phrase in phrases if not re.search(phrase, told)] == [], told

    # A wait, a guard's finding, and a call's arguments.
    arguments = json.dumps({"path": "café.py", "text": 'print("hi")\nexit()'})
    call = {"id": "call_1", "type": "function", "function": {"name": "write", "arguments": arguments}}
    gate = asyncio.Event()
    upstream.script = [after(gate), reply(completion({"content": None, "tool_calls": [call]}, "tool_calls"))]
    first = asyncio.create_task(gateway.chat())
    await until(lambda: upstream.active)
    history = [{"role": "user", "content": "About PROJ-1234" if n == 2 else f"Line {n}"} for n in range(70)]
    second = asyncio.create_task(gateway.chat(messages=history))
    await until(lambda: len(log.query("SELECT id FROM requests")) == 2)
    gate.set()
    _, waited = await asyncio.gather(first, second)
    found = "projects found .* and noted it, in message 3"
    await expect(waited, "in the queue (for|of) gpu", found, r'path: café.py text: print\("hi"\) exit\(\)')
    page = await markup_of(gateway, f"/ui/requests/{waited.id}")
    assert await listed(gateway, link_in(page, "projects")) == [waited.id]
    target = link_in(page, "in message 3")
    marked = re.search(rf'id="{target.partition("#")[2]}">(.*?)</article>', await markup_of(gateway, target), re.DOTALL)
    assert "PROJ-1234" in marked[1] and "projects:" in marked[1]

    # A Messages request that is refused, and one that translation takes parts from.
    blocks = [
        {"type": "thinking", "thinking": "Let me look."},
        {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "tide tables"}},
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [{"type": "text", "text": "Sleet"}]}
    turns = [*said("Sail?"), {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    sent = {"model": "chat", "system": "Be brief.", "messages": turns}
    for status, body in ((400, sent), (200, sent | {"max_tokens": 9})):
        answer = await gateway.post("/v1/messages", body)
        assert answer.status == status
        await expect(answer, "Be brief.", "Let me look.", "server_tool_use.*query: tide tables", "weather.*Oslo.*Sleet")

    shell = {"type": "local_shell_call", "call_id": "c", "action": {"type": "exec", "command": ["rm", "-r", "build"]}}
    answer = await gateway.post("/v1/responses", {"model": "chat", "input": [*said("Tidy up"), shell]})
    await expect(answer, r"local_shell_call \(?input\[1\].*- rm - -r - build")

    await expect(await gateway.post("/v1/chat/completions", b"{"), "refused before its body was kept")
    await log.maintain(prune, Audit(keep_bodies_days=1e-9), "test")
    await expect(waited, "no content for this request: it was pruned")


async def test_a_conversation_reads_from_top_to_bottom(log, start_gateway, scripted):
    first, spare = await scripted(), await scripted()
    priced = {"chat": {"name": "llama", "price": {"input": 1000, "output": 1000}}}
    gateway = await start_gateway(
        first.config("gpu", models=priced),
        spare.config("spare"),
        audit={"database": str(log.location)},
        routing={"retries": 0},
    )
    await gateway.open_dashboard()
    named = {"x-conversation-id": "../a b/<c>?#"}
    history = []
    for turn in range(1, 28):
        if turn == 2:
            first.script = [failure(500, "out of memory")]
        if turn == 5:
            history[-2] = {"role": "user", "content": "A better question"}
        if turn == 20:
            history = [*said("The story so far"), *history[-1:]]
        history += said(f"Question {turn}.")
        last = await gateway.chat(headers=named, messages=history, user="ann")
        history.append({"role": "assistant", "content": ANSWER})
    await gateway.chat(messages=said("Something else"))

    conversations = await markup_of(gateway, "/ui/conversations")
    assert conversations.count('class="row"') == 2 and "ann chat Question 1. 27" in words_of(conversations)
    assert "Something else" not in await text_of(gateway, "/ui/conversations?user=ann")
    page = await markup_of(gateway, html.unescape(re.findall(r'class="row" href="([^"]*)"', conversations)[1]))
    turns = dict(enumerate(map(words_of, page.split('<section class="card turn"'))))
    assert len(turns) == 1 + 25
    assert re.search(rf"chat at gpu .* cost 0.013 user Question 3. assistant {ANSWER}", turns[3]), turns[3]
    assert "Question 2." not in turns[3]
    assert "at spare" in turns[2] and "gpu answered 500: out of memory" in turns[2]
    assert re.search("was edited.* Removed .*Question 4.* A better question", turns[5]), turns[5]
    assert "was compacted" in turns[20] and "The story so far" in turns[20]
    back = link_in(await markup_of(gateway, f"/ui/requests/{last.id}"), "Turn 27 of its conversation")
    assert back == link_in(page, "Last") and "Question 27." in await text_of(gateway, back)
    assert len(await listed(gateway, link_in(page, "27"))) == 27


@pytest.mark.parametrize("log", ["sqlite"], indirect=True)  # both stores give the same messages and replies
async def test_the_other_kinds_of_request(log, start_gateway, scripted):
    upstream = await scripted()
    models = {"m": {}}
    gateway = await start_gateway(
        upstream.config(models=models), llamacpp(upstream, models=models), audit={"database": str(log.location)}
    )
    await gateway.open_dashboard()

    async def expect(path, body, answer, phrase):
        upstream.default = answer if callable(answer) else reply(answer)
        answered = await gateway.post(path, {"model": "m"} | body if type(body) is dict else body)
        assert answered.status == 200, answered.body
        page = await text_of(gateway, f"/ui/requests/{answered.id}")
        shown = (await log.run("show", answered.id)).stdout
        for told in (page, " ".join(shown.replace("│", "").split())):
            assert re.search(phrase, told), told

    async def speak(request, body):
        return web.Response(body=b"sound", content_type="audio/mpeg")

    scores = {"results": [{"index": 0, "relevance_score": 0.125}, {"index": 1, "relevance_score": 0.9}]}
    ranked = "query .*Pets.*document 0 .*Tax.*ranking .*0.9 document 1: Cats 0.125 document 0: Tax"
    await expect("/v1/rerank", {"query": "Pets", "documents": ["Tax", "Cats"]}, scores, ranked)
    heard = r"recording .*audio/wav, [\d,]+ bytes SHA-256 \w{64}.*transcript .*Good day"
    await expect("/v1/audio/transcriptions", form(model="m"), {"text": "Good day"}, heard)
    spoken = f"text to speak .*Morning.*speech .*audio/mpeg, 5 bytes SHA-256 {sha256(b'sound').hexdigest()}"
    await expect("/v1/audio/speech", {"input": "Morning", "voice": "alloy"}, speak, spoken)
    images = {"data": [{"b64_json": "iVBORw0KGgo="}]}
    await expect("/v1/images/generations", {"prompt": "A fox"}, images, "prompt .*A fox.*image/png, 8 bytes SHA-256")
    code = {"input_extra": [{"filename": "a.py", "text": "X = 1"}], "input_prefix": "def f(", "input_suffix": "pass"}
    filled = "context from a.py .*X = 1.*before the cursor .*def f.*after the cursor .*pass.*filled in .*x, y"
    await expect("/infill", code, {"content": "x, y"}, filled)
    await expect("/tokenize", {"content": "Hi there"}, {"tokens": [5, 6]}, r"text .*Hi there.*tokens .*2\. The log")


async def test_a_search_shows_its_words_and_leads_to_them(log, start_gateway, scripted):
    history = [f"Line {n}" for n in range(100)]
    history[4] = "filler " * 5000 + "on the <Straße> at noon"
    await log.open()
    await log.write(
        record(*history, conversation_name="walk"),
        record("Summed up", conversation_name="walk"),
        record("Where?", reply="In the Strasse."),
        record("Hi", outcome="failed", error="No such straße"),
        record("Hi", extra={"metadata": {"place": "STRASSE 7"}}),
        record("Nothing of the kind"),
    )
    await log.close()
    gateway = await start_gateway((await scripted()).config(), audit={"database": str(log.location)})
    await gateway.open_dashboard()

    page = await markup_of(gateway, "/ui/requests?text=STRASSE")
    rows = re.findall(r'class="row" href="([^"]*)".*?<b>(.*?)</b>.*?<mark>(.*?)</mark>', page, re.DOTALL)
    found = [("request", "STRASSE"), ("error", "straße"), ("reply", "Strasse"), ("message 5", "Straße")]
    assert [(where, words) for _, where, words in rows] == found
    assert "on the &lt;<mark>Straße</mark>&gt; at noon" in page
    for target, _, words in rows:
        opened, anchor = await markup_of(gateway, html.unescape(target)), target.partition("#")[2]
        place = re.search(rf'id="{anchor}">(.*?)</article>', opened, re.DOTALL)[1] if anchor else opened
        assert f"<mark>{words}</mark>" in place
    table = (await log.run("logs", "--text", "STRASSE")).stdout
    assert "message 5: …filler on the <Straße> at noon" in table and "reply: In the Strasse." in table

    conversations = await markup_of(gateway, "/ui/conversations?text=STRASSE")
    assert "<mark>Straße</mark>" in conversations and link_in(conversations, "message 5") == html.unescape(rows[-1][0])
    nothing = await markup_of(gateway, "/ui/conversations?text=no+such")
    assert len(await listed(gateway, link_in(nothing, "Look among all requests"))) == 1
