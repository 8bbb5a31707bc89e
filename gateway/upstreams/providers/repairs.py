"""Fits each request to one upstream: by its provider's row, by what it refused before, and by what it refuses now."""

from itertools import islice
from typing import Any

from gateway.core.errors import Fault, Repair, UpstreamError
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.providers.changes import Change
from gateway.upstreams.providers.history import CallIds, Signatures, is_plain
from gateway.upstreams.providers.prefill import BY_PREFIX_WITH_ECHO, Prefill, remove_flags
from gateway.upstreams.providers.refusals import Cure, asks_for_prefix, cures
from gateway.upstreams.providers.table import UNKNOWN, Provider

MAX_REPAIRS = 12  # of one request at one upstream
MAX_MODELS = 1000
MAX_CHANGES = 64  # that are remembered for one model

_CURES = "cures:"
_PREFILL = "prefill"

Changes = dict[str, Change]  # by subject, in the order that they are made


class Repairs:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        # Signatures come first, because they are read from the ids.
        row = (Signatures(provider.reads_signatures), CallIds(), *provider.changes)
        self._for_chats: Changes = {change.subject: change for change in row}
        self._learnt: dict[tuple[str, str], Changes] = {}

    def apply(self, exchange: Exchange) -> Prefill | None:
        """Change the body and name each change. Returns the way in which a continuation was asked for, if one was."""
        kind, body = exchange.call.kind, exchange.body
        changes = self._for_chats if kind == "chat" else {}
        if self._learnt or exchange.repairs:
            changes = changes | self._learnt.get((kind, exchange.model.name), {})
            changes |= {cure.change.subject: cure.change for cure in _cures_of(exchange)}
        elif self._provider is UNKNOWN and is_plain(body):
            return None
        prefill = self._ask_for_prefill(exchange) if kind == "chat" else None
        for change in changes.values():
            exchange.dropped += change.apply(body)
        return prefill

    def find(self, exchange: Exchange, error: UpstreamError, refusal: Any) -> None:
        """Give `error` the repair for the refusal. An upstream that no harmless one would satisfy is passed over."""
        if error.fault not in (Fault.BAD_REQUEST, Fault.UNSUPPORTED) or len(exchange.repairs) >= MAX_REPAIRS:
            return
        if exchange.call.wants_prefill and asks_for_prefix(refusal):
            error.repair = Repair(_PREFILL, BY_PREFIX_WITH_ECHO)
            return
        trial = exchange.body.copy()
        found: list[Cure] = []
        complaints = list(islice(cures(refusal, exchange.body), MAX_CHANGES))
        try:
            for choices in complaints:
                if cure := next((cure for cure in choices if cure.change.apply(trial)), None):
                    found.append(cure)
        except UpstreamError:
            found = []
        if found:
            error.repair = Repair(f"{_CURES}{found}", found)
        elif complaints:
            error.fault = Fault.UNSUPPORTED

    def remember(self, exchange: Exchange) -> None:
        """Keep the repairs of a request that the upstream has accepted, for the model's later requests."""
        lasting = {cure.change.subject: cure.change for cure in _cures_of(exchange) if cure.is_lasting}
        if not lasting:
            return
        key = (exchange.call.kind, exchange.model.name)
        self._learnt[key] = dict(list((self._learnt.pop(key, {}) | lasting).items())[-MAX_CHANGES:])
        if len(self._learnt) > MAX_MODELS:
            del self._learnt[next(iter(self._learnt))]

    def _ask_for_prefill(self, exchange: Exchange) -> Prefill | None:
        prefill: Prefill | None = exchange.repairs.get(_PREFILL)
        if prefill and not exchange.is_prefill:
            exchange.dropped.remove("prefill")
        elif exchange.is_prefill:
            prefill = prefill or self._provider.prefill
        if prefill:
            prefill.ask(exchange.body)
        elif self._provider is not UNKNOWN and not (self._provider.prefill and self._provider.prefill.flags):
            exchange.dropped += remove_flags(exchange.body)
        return prefill


def _cures_of(exchange: Exchange) -> list[Cure]:
    return [cure for name, found in exchange.repairs.items() if name.startswith(_CURES) for cure in found]
