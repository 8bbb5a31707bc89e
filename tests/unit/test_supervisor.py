"""The supervisor's order of loading and unloading, with servers that only note what happens to them."""

import asyncio
import random
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import pytest

from gateway.core.call import Priority
from gateway.core.errors import Fault, UpstreamError
from gateway.local.supervisor import Launchable, Supervisor
from gateway.routing.queue import Queue
from gateway.upstreams.slots import Waiter

LONG = 1000


class QueueTimeout(Exception):
    pass


class Machine:
    def __init__(self, max_loaded=1, ttl=0, slots=None):
        self.supervisor, self.queue, self.slots = Supervisor(), Queue(), slots
        self.unprepared = set()
        self.may_prepare = asyncio.Event()
        self.configure(max_loaded, ttl)
        self.events = []
        self.in_memory = set()
        self.most_in_memory = 0
        self.may_load = asyncio.Event()
        self.may_load.set()
        self.broken = set()

    def configure(self, max_loaded, ttl):
        models = {
            name: Launchable(
                name, partial(Server, self, name), partial(self.is_prepared, name), partial(self.prepare, name)
            )
            for name in "abcde"
        }
        self.supervisor.configure(models, max_loaded, ttl)

    def is_prepared(self, name):
        return name not in self.unprepared

    async def prepare(self, name):
        await self.may_prepare.wait()
        if name in self.broken:
            raise UpstreamError(Fault.LAUNCH, "lacks its file")
        self.unprepared.discard(name)

    @asynccontextmanager
    async def lease(self, name, seconds=LONG, client="one"):
        supervisor = self.supervisor
        if supervisor.has_room(name):
            slot = supervisor.take(name)
        elif not (slot := await self.queue.wait(Waiter(client, name, [supervisor], seconds), 1000, LONG)):
            raise QueueTimeout
        try:
            yield await supervisor.server_for(slot)
        finally:
            slot.release()

    async def use(self, name, until=None, seconds=LONG, client="one"):
        async with self.lease(name, seconds, client) as server:
            self.events.append(f"use {name}")
            await (until.wait() if until else asyncio.sleep(0))
            assert not server.was_stopped
            return server

    async def begin(self, name, until=None, client="one"):
        task = asyncio.create_task(self.use(name, until, client=client))
        await settle()
        return task


class Server:
    def __init__(self, machine, name):
        self.machine, self.name = machine, name
        self.crash = asyncio.Event()
        self.was_stopped = False

    async def start(self):
        machine = self.machine
        machine.events.append(f"start {self.name}")
        machine.in_memory.add(self)
        machine.most_in_memory = max(machine.most_in_memory, len(machine.in_memory))
        await asyncio.sleep(0)
        await machine.may_load.wait()
        if self.name in machine.broken:
            raise UpstreamError(Fault.LAUNCH, "is broken")
        return machine.slots

    async def wait(self):
        await self.crash.wait()

    async def stop(self):
        self.was_stopped = True
        await asyncio.sleep(0)
        self.machine.in_memory.discard(self)
        self.machine.events.append(f"stop {self.name}")


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


@pytest.fixture
async def machine_with():
    machines = []

    def build(**settings):
        machines.append(Machine(**settings))
        return machines[-1]

    yield build
    for machine in machines:
        await machine.supervisor.close()
        assert not machine.in_memory


async def test_simultaneous_first_requests_start_one_server(machine_with):
    machine = machine_with()
    await asyncio.gather(*(machine.use("a") for _ in range(20)))
    assert machine.events == ["start a"] + ["use a"] * 20


async def test_the_least_recently_used_model_makes_room(machine_with):
    machine = machine_with(max_loaded=2)
    for name in "abac":
        await machine.use(name)
    assert [machine.supervisor.state(name) for name in "abc"] == ["loaded", "unloaded", "loaded"]
    assert machine.events[-3:] == ["stop b", "start c", "use c"]


async def test_an_idle_model_goes_before_one_that_is_in_use(machine_with):
    machine, done = machine_with(max_loaded=2), asyncio.Event()
    long = await machine.begin("a", done)
    await machine.use("b")
    await machine.use("c")
    assert "stop a" not in machine.events
    done.set()
    await long


async def test_a_busy_model_finishes_its_requests_but_cannot_keep_another_out(machine_with):
    machine, done = machine_with(), asyncio.Event()
    tasks = [await machine.begin("a", done), await machine.begin("b"), await machine.begin("a")]
    assert machine.events == ["start a", "use a"]
    done.set()
    await asyncio.gather(*tasks)
    assert machine.events[2:] == ["stop a", "start b", "use b", "stop b", "start a", "use a"]


async def test_a_model_is_spared_when_the_request_for_its_place_leaves(machine_with):
    machine, done = machine_with(), asyncio.Event()
    first, rival, second = await machine.begin("a", done), await machine.begin("b"), await machine.begin("a")
    rival.cancel()
    await second
    done.set()
    await first
    assert machine.events == ["start a", "use a", "use a"]


async def test_a_model_whose_requests_keep_giving_up_still_gets_its_turn(machine_with):
    machine, done = machine_with(), asyncio.Event()
    busy = await machine.begin("a", done)
    with pytest.raises(QueueTimeout):
        await machine.use("b", seconds=0)
    await machine.use("a", seconds=0)  # one stray request changes nothing
    for name in "bba":
        with pytest.raises(QueueTimeout):
            await machine.use(name, seconds=0)
        await settle()
    done.set()
    await busy
    await settle()
    assert machine.events == ["start a", "use a", "use a", "stop a", "start b"]
    await machine.use("b", seconds=0)


async def test_a_claim_ends_with_its_model(machine_with):
    machine, done = machine_with(), asyncio.Event()
    busy = await machine.begin("a", done)
    await asyncio.gather(*(machine.use("b", seconds=0) for _ in range(2)), return_exceptions=True)
    await machine.supervisor.close(keep="a")
    done.set()
    await busy
    await settle()
    assert machine.events == ["start a", "use a"]


async def test_only_another_models_load_is_queueing(machine_with):
    machine = machine_with()
    await machine.use("a")
    machine.may_load.clear()
    swapping = asyncio.gather(machine.use("b", seconds=0), machine.use("b", seconds=0))
    await settle()
    with pytest.raises(QueueTimeout):
        await machine.use("c", seconds=0)
    machine.may_load.set()
    await swapping


async def test_a_load_goes_on_when_the_request_that_began_it_leaves(machine_with):
    machine = machine_with()
    machine.may_load.clear()
    first, second = await machine.begin("a"), await machine.begin("a")
    first.cancel()
    await settle()
    assert machine.supervisor.state("a") == "loading"
    machine.may_load.set()
    await second
    assert machine.events == ["start a", "use a"]


async def test_a_failed_load_fails_all_who_waited_and_is_tried_afresh(machine_with):
    machine = machine_with()
    machine.broken.add("a")
    errors = await asyncio.gather(machine.use("a"), machine.use("a"), return_exceptions=True)
    assert [str(error) for error in errors] == ["is broken"] * 2
    machine.broken.clear()
    await machine.use("a")
    assert machine.events == ["start a", "stop a", "start a", "use a"]


async def test_a_crashed_server_is_replaced(machine_with):
    machine = machine_with()
    first = await machine.use("a")
    first.crash.set()
    await settle()
    assert machine.supervisor.state("a") == "unloaded"
    assert await machine.use("a") is not first


async def test_new_limits_apply_to_running_servers(machine_with):
    machine = machine_with(max_loaded=3)
    for name in "abc":
        await machine.use(name)
    machine.configure(2, 0)
    await settle()
    assert [machine.supervisor.state(name) for name in "abc"] == ["unloaded", "loaded", "loaded"]
    machine.configure(2, 0.01)
    await asyncio.sleep(0.05)
    await settle()
    assert not machine.in_memory


async def test_ttl_counts_only_idle_time(machine_with):
    machine = machine_with(ttl=0.02)
    await machine.use("a")
    async with machine.lease("a"):
        await asyncio.sleep(0.08)
        assert machine.supervisor.state("a") == "loaded"
    await asyncio.sleep(0.08)
    await settle()
    assert machine.supervisor.state("a") == "unloaded"


async def test_clients_take_turns_also_where_that_takes_a_swap(machine_with):
    machine, done = machine_with(slots=1), asyncio.Event()
    tasks = [await machine.begin("a", done, client="batch") for _ in range(4)]
    tasks.append(await machine.begin("b", client="person"))
    assert (machine.supervisor.active, machine.supervisor.limit, machine.supervisor.waiting) == (1, 1, 4)
    done.set()
    await asyncio.gather(*tasks)
    assert [event[-1] for event in machine.events if event.startswith("use")] == list("aabaa")


async def test_a_load_serves_all_of_a_clients_requests_that_waited_for_it(machine_with):
    machine, done = machine_with(slots=1), asyncio.Event()
    tasks = [await machine.begin(name, done) for name in "ababab"]
    done.set()
    await asyncio.gather(*tasks)
    assert [event[-1] for event in machine.events if event.startswith("use")] == list("abbbaa")


async def test_no_model_makes_room_for_one_that_is_still_being_fetched(machine_with):
    machine = machine_with()
    await machine.use("a")
    machine.unprepared.add("b")
    fetching = asyncio.create_task(machine.use("b", seconds=0))
    await settle()
    await machine.use("a", seconds=0)
    assert (machine.supervisor.waiting, machine.events) == (1, ["start a", "use a", "use a"])
    machine.may_prepare.set()
    await fetching
    assert machine.events[3:] == ["stop a", "start b", "use b"]


async def test_a_failed_fetch_fails_all_who_waited(machine_with):
    machine = machine_with()
    machine.unprepared.add("a")
    machine.broken.add("a")
    machine.may_prepare.set()
    errors = await asyncio.gather(machine.use("a"), machine.use("a"), return_exceptions=True)
    assert ([str(error) for error in errors], machine.events) == (["lacks its file"] * 2, [])


@pytest.mark.parametrize("seed", range(40))
async def test_any_mix_of_requests_and_departures_is_served_within_the_limit(machine_with, seed):
    chance = random.Random(seed)
    limit = chance.randint(1, 3)
    machine, tasks = machine_with(max_loaded=limit, slots=chance.choice((None, 1, 2))), []
    for _ in range(150):
        use = machine.use(chance.choice("aaabbcde"), seconds=chance.choice((0, LONG)), client=chance.choice("xyz"))
        tasks.append(asyncio.create_task(use))
        for _ in range(chance.choice((0, 1, 1, 2, 9))):
            await asyncio.sleep(0)
        if chance.random() < 0.3:
            chance.choice(tasks[-4:]).cancel()
    async with asyncio.timeout(10):
        await asyncio.wait(tasks)
    assert {type(task.exception()) for task in tasks if not task.cancelled()} <= {type(None), QueueTimeout}
    assert machine.most_in_memory == limit


async def test_a_low_request_swaps_no_model_out_from_under_those_who_wait(machine_with):
    machine, done = machine_with(slots=1), asyncio.Event()
    running = await machine.begin("a", done)
    low = asyncio.create_task(
        machine.queue.wait(Waiter("job", "b", [machine.supervisor], priority=Priority.LOW), 9, LONG)
    )
    await settle()
    later = await machine.begin("a")
    done.set()
    await asyncio.gather(running, later)
    (await low).release()
    assert machine.events[:3] == ["start a", "use a", "use a"]


@pytest.mark.parametrize(("wanted", "giving_way"), [("a", ["a"]), ("b", ["b"]), ("c", ["a", "a"])])
async def test_only_the_lines_in_a_persons_way_give_their_slots_up(machine_with, wanted, giving_way):
    machine = machine_with(max_loaded=2, slots=2)
    supervisor, gave_way = machine.supervisor, []

    def give_up(slot):
        gave_way.append(slot.model)
        asyncio.get_running_loop().call_soon(slot.release)

    with ExitStack() as lines:
        for name in "aabb":
            slot = supervisor.take(name)
            await supervisor.server_for(slot)
            lines.enter_context(supervisor.preemptible(slot, partial(give_up, slot)))
        await machine.use(wanted)
    assert gave_way == giving_way
