"""The routing state that all requests share, and the configuration that it currently follows."""

from collections import defaultdict

from gateway.access.allowance import Allowance
from gateway.config.schema import Config, Key
from gateway.routing.backend import Backend
from gateway.routing.policy import Plan, plan
from gateway.routing.pools import Pools
from gateway.routing.queue import Queue
from gateway.upstreams.connections import Connections

_MAX_PLANS = 4096  # clients can invent model names
_CLEANUP_SECONDS = 15


class Router:
    def __init__(self, config: Config) -> None:
        self.connections = Connections()
        self.queue = Queue()
        self.pools = Pools()
        self.backends: dict[str, Backend] = {}
        self.allowances: defaultdict[str, Allowance] = defaultdict(Allowance)
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.queue.wake_all()
        self.config = config
        self.keys = {key.name: key for key in config.keys or ()}
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._rules = {name: _rules_of(key) for name, key in self.keys.items()}
        previous, self.backends = self.backends, {}
        for upstream in config.upstreams:
            if backend := previous.pop(upstream.name, None):
                backend.configure(upstream, config)
            self.backends[upstream.name] = backend or Backend(upstream, config, self.connections, self.queue)
        for backend in previous.values():
            backend.retire()

    def plan(self, model: str, key: Key | None, also: list[str] | None = None) -> Plan:
        """The plan under the current file. A key from before a reload is held to its old and its new rules."""
        current = self.keys.get(key.name, key) if key else None
        keys = [each for each in (key, current) if each]
        if also or (key and self.keys.get(key.name) is not key):
            return plan(self.config, model, keys, also or ())
        # Keys with the same rules share their plans, so a thousand keys cost no more than one.
        cache_key = (model, self._rules[key.name] if key else None)
        found = self._plans.get(cache_key)
        if found is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            whole = plan(self.config, model, keys[:1])
            found = self._plans[cache_key] = Plan(model, whole.stages, [], whole.is_forbidden)
        return found

    async def close(self) -> None:
        for backend in self.backends.values():
            backend.retire()
        await self.connections.close(_CLEANUP_SECONDS)


def _rules_of(key: Key) -> str:
    return repr((key.allow, key.deny, key.upstreams, key.private_only))
