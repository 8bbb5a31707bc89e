"""What a request cost, and what a spent budget stops."""

import signal
import sqlite3
from contextlib import closing

import pytest

from testbed.scripted import CUT, DONE, FOREVER, ROLE, USAGE, after, chunk, completion, failure, reply, sse, text
from tests.support.faults import keys, origin, refusal, secret

# The scripted answer has 10 prompt tokens and 3 of its own, so it costs 1.6.
PRICED = {"price": {"input": 100_000, "output": 200_000}}
REPORTED = USAGE | {"cost": 0.25}


async def test_cost_is_the_answering_upstreams_price_or_its_own_figure(start_gateway, scripted):
    dear, upstream = await scripted(default=failure(404)), await scripted()
    gateway = await start_gateway(
        dear.config("dear", models={"chat": {"price": {"input": 9e6, "output": 9e6}}}),
        upstream.config(models={"chat": PRICED, "unpriced": {}}),
    )

    async def cost_of(*script, **fields):
        upstream.script += script
        return (await gateway.row((await gateway.chat(**fields)).id))["cost"]

    assert await cost_of() == await cost_of(stream=True) == pytest.approx(1.6)
    assert await cost_of(model="unpriced") is None
    assert await cost_of(reply(completion(usage=REPORTED))) == 0.25
    reporting = sse(ROLE, text("Hi"), chunk(finish_reason="stop"), chunk(choices=[], usage=REPORTED), DONE)
    assert await cost_of(reporting, model="unpriced", stream=True) == 0.25
    assert await cost_of(reply(completion(usage=USAGE | {"cost": -5})), model="unpriced") is None
    assert await cost_of(failure(400)) is None
    assert await cost_of(sse(ROLE, text("Half an answer"), CUT), stream=True) > 0


@pytest.mark.parametrize(
    ("period", "stop"), [("day", signal.SIGTERM), ("week", signal.SIGTERM), ("month", signal.SIGKILL)]
)
async def test_a_budget_holds_across_restarts_and_free_models_go_on(start_gateway, scripted, period, stop):
    paid, free = await scripted(), await scripted()
    gateway = await start_gateway(
        paid.config("paid", models={"chat": PRICED, "either": PRICED}),
        free.config("free", private=True, models={"either": {}, "zero": {"price": {"input": 0}}}),
        keys=keys("a", "b", budget={period: 3}),
    )
    assert (await gateway.chat(secret("a"))).status == 200
    await gateway.row()
    await gateway.stop(stop)
    await gateway.start()
    assert origin(await gateway.chat(secret("a"), model="either")) == "paid"

    for has_restarted in (False, True):
        refused = await gateway.chat(secret("a"))
        assert refusal(refused) == (429, "budget_exceeded") and int(refused.headers["Retry-After"]) > 0
        assert [origin(await gateway.chat(secret("a"), model=name)) for name in ("either", "zero")] == ["free"] * 2
        if not has_restarted:
            await gateway.row(refused.id)
            await gateway.stop(stop)
            await gateway.start()
    assert len(paid.requests) == 2
    assert origin(await gateway.chat(secret("b"))) == "paid"
    await gateway.reload(gateway.config | {"keys": keys("a", budget={period: 10})})
    assert origin(await gateway.chat(secret("a"))) == "paid"


async def test_pruning_the_log_does_not_refill_a_budget(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(models={"chat": PRICED}), keys=keys("a", budget={"day": 1}))
    await gateway.chat(secret("a"))
    await gateway.stop()
    gateway.write_config(gateway.config | {"audit": {"keep_days": 0}})
    assert (await gateway.command("prune")).returncode == 0
    with closing(sqlite3.connect(gateway.database)) as connection:
        assert connection.execute("SELECT count(*) FROM requests").fetchone() == (0,)
    await gateway.start()
    assert refusal(await gateway.chat(secret("a"))) == (429, "budget_exceeded")


@pytest.mark.parametrize("stream", [False, True])
async def test_an_attempt_that_times_out_is_charged_for_its_prompt(start_gateway, scripted, stream):
    slow, other = await scripted(default=after(FOREVER)), await scripted(failure(404))
    gateway = await start_gateway(
        slow.config("slow", models={"chat": PRICED}, timeouts={"total": 0.2}),
        other.config(models={"chat": PRICED}),
        keys=keys("a", budget={"day": 2.5}),
    )
    failed = await gateway.row((await gateway.chat(secret("a"), stream=stream)).id)
    assert (failed["status"], failed["prompt_tokens"], failed["usage_estimated"]) == (504, 6, 1)
    assert failed["cost"] == pytest.approx(0.6)

    answered = await gateway.row((await gateway.chat(secret("a"), stream=stream)).id)
    assert (answered["prompt_tokens"], answered["cost"]) == (10, pytest.approx(0.6 + 1.6))
    assert refusal(await gateway.chat(secret("a"))) == (429, "budget_exceeded")
