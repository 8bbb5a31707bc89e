"""The routing state that all requests share, and the configuration that it currently follows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gateway.config.schema import Config, Key, Rules
from gateway.core.call import Call, Priority
from gateway.db.pool import Pool
from gateway.keys.keyring import Keyring
from gateway.routing.backend import Backend, Member
from gateway.routing.policy import ROUTING_RULES, Candidate, Plan, plan
from gateway.routing.pools import Pools
from gateway.routing.queue import Queue
from gateway.upstreams.connections import Connections
from gateway.upstreams.slots import Slots

_MAX_PLANS = 4096  # clients can invent model names
_CLEANUP_SECONDS = 15


class Router:
    def __init__(
        self, config: Config, keyring: Keyring, log: Pool, slots_of: Callable[[str], Slots] = lambda name: Slots()
    ) -> None:
        """`slots_of` gives an upstream's slots by its name."""
        self._slots_of = slots_of
        self._keyring = keyring
        self.log = log
        self.connections = Connections()
        self.queue = Queue()
        self.pools = Pools()
        # Told of a private upstream, the other that a request goes to instead, and whether the first is down or full.
        self.on_spill: Callable[[str, str, str], None] | None = None
        self.backends: dict[str, Backend] = {}
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.queue.wake_all()
        self.config = config
        self._plans: dict[tuple[object, ...], Plan] = {}
        previous, self.backends = self.backends, {}
        for upstream in config.upstreams:
            if backend := previous.pop(upstream.name, None):
                backend.configure(upstream, config)
            else:
                backend = Backend(upstream, config, self.connections, self.queue, self._slots_of(upstream.name))
            self.backends[upstream.name] = backend
        for backend in previous.values():
            backend.retire()

    def rules_of(self, key: Key | None) -> Sequence[Rules]:
        return self._keyring.rules_of(key) if key else []

    def member_of(self, candidate: Candidate) -> Member:
        return Member(candidate, self.backends[candidate.upstream.name])

    def plan(
        self,
        model: str,
        key: Key | None,
        also: list[str] | None = None,
        guard: str | None = None,
        is_low: bool = False,
        side: str | None = None,
    ) -> Plan:
        """The plan under the current file, for a request that began with this key."""
        rules = self._keyring.rules_of(key) if key else []
        if also:
            return plan(self.config, model, rules, also, guard, is_low, side)
        # Keys with the same rules share their plans, so a thousand keys cost no more than one.
        cache_key = (model, guard, is_low, side, *map(ROUTING_RULES, rules))
        found = self._plans.get(cache_key)
        if found is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            found = self._plans[cache_key] = replace(
                plan(self.config, model, rules, (), guard, is_low, side), exclusions=[]
            )
        return found

    def plan_for(self, call: Call, key: Key | None) -> Plan:
        return self.plan(
            call.model, key, call.body.get("models"), call.kept_private_by, call.priority is Priority.LOW, call.side
        )

    async def close(self) -> None:
        for backend in self.backends.values():
            backend.retire()
        await self.connections.close(_CLEANUP_SECONDS)
