"""What one gateway can see that is worth an alert."""

import time
from collections.abc import Iterator

from gateway.alerts import faults
from gateway.alerts.faults import Fault
from gateway.audit.record import Record
from gateway.cluster.nodes import Node
from gateway.config.schema import Key, Rules, expiry_of
from gateway.core.jsonio import Json
from gateway.pipeline.state import Gateway
from gateway.routing.backend import Backend
from gateway.routing.health import FAILURES_TO_REST

Sighting = tuple[Fault, Json]  # with the detail of its event

_NOTICED_SECONDS = 30  # after its last heartbeat, by when a gateway's death has been seen


def upstreams_down(gateway: Gateway) -> Iterator[Sighting]:
    for name, backend in gateway.router.backends.items():
        reason = _why_down(backend) if backend.upstream.enabled else None
        if reason or backend.upstream.private:
            backend.check_if_quiet()  # or only a request could show that it is back
        if reason:
            yield Fault(faults.UPSTREAM_DOWN_EVENT, name), {"upstream": name, "reason": reason}


def nodes_lost(nodes: list[Node]) -> Iterator[Sighting]:
    """One that was started again at once has still died."""
    for node in nodes:
        if not node.is_alive and (not node.is_replaced or node.silent_seconds < _NOTICED_SECONDS):
            yield Fault(faults.NODE_LOST_EVENT, node.name), {"node": node.name}


def keys_expiring(gateway: Gateway) -> Iterator[Sighting]:
    """And teams. A person's own keys are their own concern."""
    config, now = gateway.config, time.time()
    managed = gateway.keyring.managed.by_name.values()
    owners: list[Rules] = [*(config.keys or ()), *config.teams]
    owners += (key for key, stored in managed if not stored.revoked_at and "owner" not in stored.rules)
    for each in owners:
        if each.enabled and each.expires and 0 < expiry_of(each.expires) - now <= faults.EXPIRY_NOTICE_SECONDS:
            noun = "key" if isinstance(each, Key) else "team"
            fault = Fault(faults.KEY_EXPIRING_EVENT, f"{noun} {each.expires} {each.name}")
            yield fault, {noun: each.name, "expires": each.expires}


def guards_matched(record: Record) -> Iterator[Sighting]:
    for guard, detector, action, _ in record.findings:
        detail = {"guard": guard, "action": action, "detector": detector, "key": record.key_name, "request": record.id}
        yield Fault(faults.GUARD_EVENT, f"{guard}\n{record.key_name or ''}"), detail


def known_well(gateway: Gateway, nodes: list[Node]) -> set[Fault]:
    """The faults of which this gateway can say that they are not there now."""
    living = {gateway.node, *(node.name for node in nodes if node.is_alive)}
    well = {Fault(faults.NODE_LOST_EVENT, name) for name in living}
    for name, backend in gateway.router.backends.items():
        is_known = max(backend.observed.answered_at, backend.observed.checked_at) > 0
        if backend.upstream.enabled and is_known and not _why_down(backend):
            well |= {Fault(faults.UPSTREAM_DOWN_EVENT, name), Fault(faults.SPILL_EVENT, name)}
    return well


def _why_down(backend: Backend) -> str | None:
    observed = backend.observed
    if check := observed.failing_check(time.monotonic()):
        return check.message
    in_a_row = observed.failures_after(max(observed.answered_at, observed.recovered_at))
    return in_a_row[-1].message if len(in_a_row) >= FAILURES_TO_REST and not observed.is_reachable_again else None
