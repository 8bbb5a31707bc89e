"""How the members of a pool share the load."""

import asyncio
from collections import Counter

from testbed.harness import running_llama_server, until
from testbed.scripted import ANSWER, after, answer, failure
from tests.support.faults import launch, origin, said

SYSTEM = [{"role": "system", "content": "You are terse."}]


def continued(messages, question, reply=ANSWER):
    return [*messages, {"role": "assistant", "content": reply}, *said(question)]


async def test_load_is_shared_by_weight(start_gateway, scripted):
    big, small, between = await scripted(), await scripted(), await scripted()
    gateway = await start_gateway(
        big.config("big", pool="gpus", weight=3), between.config("between"), small.config("small", pool="gpus")
    )
    assert Counter([origin(await gateway.chat()) for _ in range(12)]) == {"big": 9, "small": 3}

    gate = asyncio.Event()
    big.default = small.default = after(gate)
    requests = asyncio.gather(*(gateway.chat() for _ in range(8)))
    await until(lambda: big.active + small.active == 8)
    assert (big.active, small.active) == (6, 2)
    gate.set()
    await requests

    big.default = failure(404)
    assert {origin(await gateway.chat()) for _ in range(4)} == {"small"}
    assert not between.requests


async def test_conversations_spread_and_then_stay_unless_their_member_is_full(start_gateway, scripted):
    members = {"a": await scripted(), "b": await scripted()}
    gateway = await start_gateway(*(up.config(name, pool="gpus", max_concurrency=2) for name, up in members.items()))
    preamble = continued([*SYSTEM, *said("An example")], "")[:-1]
    conversations = [[*preamble, *said(f"Topic {number}")] for number in range(6)]
    homes = [origin(await gateway.chat(messages=messages)) for messages in conversations]
    assert Counter(homes) == {"a": 3, "b": 3}

    for order in ((0, 2, 4, 1, 3, 5), (5, 3, 2, 0, 1, 4)):
        for number in order:
            conversations[number] = continued(conversations[number], "Go on")
            assert origin(await gateway.chat(messages=conversations[number])) == homes[number]

    gate, home = asyncio.Event(), members[homes[0]]
    home.default = after(gate)
    neighbours = [continued(conversations[number], "More") for number in (2, 4)]
    busy = [await launch(gateway, messages=messages) for messages in neighbours]
    await until(lambda: home.active == 2)
    moved = continued(conversations[0], "More")
    new_home = origin(await gateway.chat(messages=moved))
    assert new_home != homes[0]
    gate.set()
    await asyncio.gather(*busy)
    home.default = answer
    assert origin(await gateway.chat(messages=continued(moved, "Again"))) == new_home


async def test_affinity_keeps_real_prompt_caches_warm(start_gateway):
    """Run with -s to see the figures that docs/reference/performance.md gives."""

    async def converse(run, models):
        """Three conversations of four turns. `models` names the model to ask in each request."""
        chats = [said(f"{run} {topic}: " + f"notes on {topic}, " * 3) for topic in ("tides", "bread", "chess")]
        cached = prompt = 0
        for step, model in enumerate(models):
            reply = await gateway.chat(model=model, messages=chats[step % 3], max_tokens=2, temperature=0)
            question = f"Consider point {step}, and think it over."
            chats[step % 3] = continued(chats[step % 3], question, reply.text)
            row = await gateway.row(reply.id)
            if step >= 3:
                cached, prompt = cached + row["cached_tokens"], prompt + row["prompt_tokens"]
        print(f"{run}: {cached} of {prompt} prompt tokens were cached")
        return cached / prompt

    arguments = ("-c", "3072", "-np", "3")
    with running_llama_server(*arguments) as first, running_llama_server(*arguments) as second:
        gateway = await start_gateway(
            *(
                {"name": name, "type": "llamacpp", "url": url, "pool": "gpus", "allow": ["chat", name]}
                for name, url in (("a", first), ("b", second))
            )
        )
        alternating = await converse("alternating", "ab" * 6)
        pooled = await converse("pooled", ["chat"] * 12)

    assert pooled > 0.6 and pooled > alternating + 0.15
