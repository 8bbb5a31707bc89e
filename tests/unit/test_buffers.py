"""Who gets room for a body next."""

import asyncio

import pytest

from gateway.core.errors import ApiError
from gateway.pipeline.buffers import LOW_REQUESTS, Allocation, Buffers


async def ask(buffers, client, size, has_arrived=True):
    claim = Allocation(size)

    async def wait():
        await buffers.wait_for_room(claim, client, 30)
        if has_arrived:
            buffers.note_arrived(claim, size)

    task = asyncio.create_task(wait())
    await settle()
    return claim, task


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_a_client_may_fill_the_room_but_gets_no_more_than_half_while_others_wait():
    buffers = Buffers(100)
    held = [await ask(buffers, "a", 25) for _ in range(4)]
    assert all(task.done() for _, task in held)
    waiting = [await ask(buffers, client, 25) for client in "abb"]
    for (claim, _), expected in zip(held, ([0, 1, 0], [0, 1, 1], [1, 1, 1]), strict=False):
        buffers.release(claim)
        await settle()
        assert [task.done() for _, task in waiting] == expected


async def test_bodies_that_are_only_announced_leave_half_to_others():
    buffers = Buffers(100)
    asked = [await ask(buffers, client, 25, has_arrived=False) for client in "aaab"]
    assert [task.done() for _, task in asked] == [True, True, False, True]
    buffers.note_arrived(asked[0][0], 1)
    await asked[2][1]


async def test_low_requests_leave_half_to_others():
    buffers = Buffers(100)
    asked = [await ask(buffers, client, 25) for client in (*[LOW_REQUESTS] * 3, "a", "a")]
    assert [task.done() for _, task in asked] == [True, True, False, True, True]


async def test_a_wait_that_ends_gives_up_its_place():
    buffers = Buffers(100)
    await ask(buffers, "a", 50), await ask(buffers, "b", 30)
    large = Allocation(50)
    with pytest.raises(ApiError, match="max_buffered_mb"):
        await buffers.wait_for_room(large, "c", 0)
    _, behind = await ask(buffers, "d", 20)
    assert not behind.done()
    buffers.release(large)
    await behind
