"""Asking for a request's limits together must not show in any answer or count."""

import random
from contextlib import suppress
from types import SimpleNamespace

import pytest

from gateway.audit.record import timestamp
from gateway.config.schema import Budget, Config, Key, Quota, Team
from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.keys.keyring import Keyring
from gateway.limits import memory_ledger
from gateway.limits.ledger import Charge
from gateway.limits.memory_ledger import MemoryLedger
from gateway.limits.meter import BudgetRefusal, Meter

CALL = Call("chat", {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 94})
LIMITS = {"requests_per_minute": 6, "max_concurrency": 3, "tokens_per_minute": 450, "budget": Budget(day=4)}


class CountingLedger(MemoryLedger):
    takes = 0

    def take(self, request_id, reservations):
        self.takes += 1
        return super().take(request_id, reservations)


async def start(meter, is_body_here, user, course, is_in_turn=False):
    """As `call_model` and routing do it. Returns the refusals' messages."""
    said = []
    try:
        if is_in_turn or not is_body_here:
            await meter.apply_in_turn()
        if course == "malformed":
            raise ApiError(400, "Malformed")
        await meter.admit_call(CALL, user)
        if is_in_turn or course == "guarded":
            await meter.apply_in_turn()
        if course == "unknown model":
            raise ApiError(404, "Unknown")
        try:
            if course != "free" and meter.has_budget:
                await meter.reserve(0, 1)
        except BudgetRefusal as refusal:  # a free upstream is next
            said.append(refusal.message)
        if meter.has_deferred:
            await meter.take_deferred()
    except ApiError as error:
        try:
            if error.status != 429:
                await meter.apply_in_turn()
                with suppress(ApiError):
                    await meter.take_deferred()
        except ApiError as refusal:
            return [refusal.message]
        said.append(error.message)
    return said


async def history(is_in_turn, seed, clock):
    chance = random.Random(seed)

    def limits():
        return {name: limit for name, limit in LIMITS.items() if chance.random() < 0.5}

    def rules():
        return limits() | ({"per_user": Quota(**limits())} if chance.random() < 0.3 else {})

    keys = [Key(name=name, team=chance.choice([None, "t"]), **rules()) for name in "ab"]
    keyring = Keyring(Config(upstreams=(), keys=tuple(keys), teams=(Team(name="t", **rules()),)))
    ledger, running, seen, clock.now = MemoryLedger(None, lambda threshold: None), [], [], 0
    for number in range(30):
        clock.now += chance.choice([0, 1, 15])
        headers, course = {}, chance.choice(["priced"] * 4 + ["free", "guarded", "malformed", "unknown model"])
        meter = Meter(ledger, keyring, chance.choice(keys), str(number), headers)
        said = await start(meter, chance.random() < 0.7, chance.choice("xy"), course, is_in_turn)
        seen.append((said, headers))
        if said:
            meter.settle(Charge(timestamp()[:10], 0, 0))
        else:
            running.append(meter)
        if running and chance.random() < 0.6:
            running.pop(0).settle(Charge(timestamp()[:10], 50, 0.5))
    return seen


async def test_every_answer_and_header_is_as_if_the_limits_were_applied_in_turn(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(memory_ledger, "time", clock)
    for seed in range(150):
        assert await history(False, seed, clock) == await history(True, seed, clock), seed


@pytest.mark.parametrize(("limits", "is_body_here", "takes"), [(LIMITS, True, 1), (LIMITS, False, 2), ({}, True, 0)])
async def test_a_request_within_its_limits_asks_once_its_body_is_here(limits, is_body_here, takes):
    key, ledger = Key(name="a", **limits), CountingLedger(None, None)
    meter = Meter(ledger, Keyring(Config(upstreams=(), keys=(key,))), key, "1", {})
    assert (await start(meter, is_body_here, None, "priced"), ledger.takes) == ([], takes)
