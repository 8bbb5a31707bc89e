"""`check --against-log`, on logs that a real gateway wrote."""

import asyncio
import re

import yaml

from gateway.cli.against_log import report_against_log
from gateway.server.configuration import parse_config
from testbed.harness import HELLO
from testbed.scripted import failure

LEAVES = "Would newly be sent to an upstream that is not private"
MAY_LEAVE = "Could newly reach an upstream that is not private, on failover"
REFUSED, REROUTED, ALLOWED = "Would be refused", "Would be rerouted", "Would no longer be refused"
APP, HR = {"name": "app", "key": "app-secret-0123456789"}, {"name": "hr", "key": "hr-secret-0123456789"}


def changes(capfd, gateway, *upstreams, **settings):
    """The report for the gateway's file with these changes: each heading's rows, without the last column."""
    document = gateway.config | settings | ({"upstreams": list(upstreams)} if upstreams else {})
    report_against_log(parse_config(yaml.safe_dump(document).encode(), "new.yaml", gateway.folder))
    sections = [section.splitlines() for section in capfd.readouterr().out.split("\n\n")[1:]]
    return {lines[0]: [re.split(r"  +", line)[:-1] for line in lines[2:]] for lines in sections}


async def test_each_kind_of_change(start_gateway, scripted, capfd):
    upstream = await scripted()
    gpu, spare = (upstream.config(name, private=True, allow=["chat"]) for name in ("gpu", "spare"))
    cloud = upstream.config("cloud", api_key="cloud-secret")
    gateway = await start_gateway(gpu, keys=[APP, HR | {"private_only": True}])
    for key in (APP, APP, HR):
        await gateway.chat(key["key"])
    await gateway.chat(APP["key"], model="big")
    await gateway.chat("wrong")
    await gateway.row((await gateway.chat(APP["key"], messages=5)).id)

    def both(now):
        return [["app", "chat", "2", "gpu", now], ["hr", "chat", "1", "gpu", now]]

    big_leaves = ["app", "big", "1", "refused", "cloud"]
    assert changes(capfd, gateway) == changes(capfd, gateway, gpu, spare) == {}
    assert changes(capfd, gateway, spare, gpu) == {REROUTED: both("spare")}
    assert changes(capfd, gateway, gpu | {"models": {"chat": "v2"}}) == {REROUTED: both("gpu (v2)")}
    assert changes(capfd, gateway, gpu | {"deny": ["c*"]}) == {REFUSED: both("404: no upstream serves the model")}
    assert changes(capfd, gateway, keys=[APP]) == {REFUSED: both("401: the key is not in the file")[1:]}
    assert changes(capfd, gateway, gpu | {"allow": ["*"]}) == {ALLOWED: [["app", "big", "1", "refused", "gpu"]]}
    assert changes(capfd, gateway, cloud, gpu) == {LEAVES: [big_leaves, both("cloud")[0]]}
    assert changes(capfd, gateway, gpu, cloud) == {LEAVES: [big_leaves], MAY_LEAVE: both("cloud")[:1]}
    pool = [each | {"pool": "p", "allow": ["chat"]} for each in (gpu, cloud)]
    assert changes(capfd, gateway, *pool) == {LEAVES: both("cloud")[:1]}
    assert changes(capfd, gateway, gpu | {"private": False}) == {
        LEAVES: both("gpu")[:1],
        REFUSED: both("403: not `private`, and the key is `private_only`")[1:],
    }
    assert len(upstream.requests) == 3


async def test_an_outage_is_not_taken_for_a_change_of_rules(start_gateway, scripted, capfd):
    broken, working = await scripted(default=failure(503)), await scripted()
    gpu, cloud = broken.config("gpu", private=True), working.config("cloud", api_key="cloud-secret")
    gateway = await start_gateway(gpu, cloud, routing={"retries": 0})
    for _ in range(6):
        reply = await gateway.chat()
    assert [attempt["upstream"] for attempt in await gateway.attempts(reply.id)] == ["cloud"]  # gpu was resting

    assert changes(capfd, gateway) == changes(capfd, gateway, gpu, cloud, working.config("x", private=True)) == {}
    assert changes(capfd, gateway, gpu) == {REROUTED: [["(none)", "chat", "6", "cloud", "gpu"]]}
    assert changes(capfd, gateway, keys=[APP]) == {REFUSED: [["(none)", "chat", "6", "cloud", "401: a key is needed"]]}
    rules = str(gateway.sql("SELECT * FROM event"))
    assert "cloud" in rules and "cloud-secret" not in rules and working.url not in rules
    assert gateway.sql("SELECT kind FROM events") == [{"kind": "start"}]


async def test_each_request_is_compared_with_the_rules_of_its_time(start_gateway, scripted, capfd):
    upstream = await scripted()
    first, second = (upstream.config(name, private=True) for name in ("first", "second"))
    gateway = await start_gateway(first, second)
    await gateway.chat()
    await gateway.reload({"upstreams": [second, first]})
    await asyncio.gather(gateway.chat(), gateway.chat(models=["other"]))
    await gateway.stop()

    assert changes(capfd, gateway) == {REROUTED: [["(none)", "chat", "1", "first", "second"]]}
    assert changes(capfd, gateway, first, second) == {REROUTED: [["(none)", "chat", "2", "second", "first"]]}
    assert [
        row[2] for row in changes(capfd, gateway, *(u | {"deny": ["other"]} for u in (second, first)))[REFUSED]
    ] == ["1"]


async def test_the_command(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config())
    reply = await gateway.post("/v1/chat/completions", {"model": "odd\x1b[2J", "messages": HELLO})
    await gateway.row(reply.id)
    assert "No change for 1 logged request" in (await gateway.command("check", "--against-log")).stdout

    gateway.write_config({"upstreams": [upstream.config(allow=["chat"])]})
    output = (await gateway.command("check", "--against-log")).stdout
    assert "1 of 1 logged request" in output and reply.id in output and "odd\\x1b[2J" in output

    gateway.write_config({"upstreams": [upstream.config()], "audit": {"database": "other.db"}})
    assert "There is no log" in (await gateway.command("check", "--against-log")).stdout
    assert not (gateway.folder / "other.db").exists()
