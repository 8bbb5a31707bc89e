"""Holds one request's choice of upstreams to its budgets."""

from gateway.audit.recorder import Recorder
from gateway.config.schema import Price
from gateway.core.call import Call
from gateway.core.usage import Usage
from gateway.limits.meter import BudgetRefusal, Meter
from gateway.prices.cost import cost_of
from gateway.routing.backend import Member
from gateway.routing.model_settings import apply_settings
from gateway.routing.policy import Candidate, Target, serves


class Spending:
    __slots__ = ("_call", "_meter", "_recorder", "_reserved_for", "refusal")

    def __init__(self, call: Call, meter: Meter, recorder: Recorder) -> None:
        self.refusal: BudgetRefusal | None = None
        self._call = call
        self._meter = meter
        self._recorder = recorder
        self._reserved_for: list[Target] = []

    def rules_out(self, candidate: Candidate) -> bool:
        if self.refusal is None:
            return False
        # A budget that is only reserved will soon have room again. That is no reason to send a prompt outside.
        return bool(self._prices_at(candidate)) or (self.refusal.is_passing and not candidate.upstream.private)

    def covers(self, members: list[Member]) -> bool:
        return not (self._meter.has_deferred or self._lacks_reservation(members))

    async def reserve_for(self, members: list[Member]) -> bool:
        """Reserve the likely cost at the dearest of them. After a refusal, `rules_out` says what is left."""
        if self._lacks_reservation(members):
            try:
                await self._reserve(members)
            except BudgetRefusal as refusal:
                self.refusal = refusal
                return False
            self._reserved_for = [candidate.target for candidate, _ in members]
        elif self._meter.has_deferred:
            await self._meter.take_deferred()
        return True

    async def confirm_for(self, members: list[Member]) -> None:
        """After a wait. The request keeps the place that it reserved, unless the budget has been spent meanwhile."""
        if self._reserved_for:
            try:
                await self._reserve(members)
            except BudgetRefusal as refusal:
                self.refusal = None if refusal.is_passing else refusal

    def begin_attempt(self) -> None:
        """The reservation is this attempt's. Another attempt needs its own."""
        self._reserved_for = []

    def _lacks_reservation(self, members: list[Member]) -> bool:
        return self._meter.has_budget and any(
            candidate.target not in self._reserved_for and self._prices_at(candidate) for candidate, _ in members
        )

    async def _reserve(self, members: list[Member]) -> None:
        costs = [0.0]
        for candidate, backend in members:
            body, operation = apply_settings(self._call, candidate)[0], self._call.operation
            context_length = backend.capability("context_length", candidate.settings)
            usage = Usage(operation.likely_prompt_tokens(body), operation.likely_answer_tokens(body, context_length))
            units = operation.count_units(body)
            costs += (cost_of(usage, price, units) or 0 for price in self._prices_at(candidate))
        await self._meter.reserve(billed=self._recorder.record.cost or 0, likely=max(costs))

    def _prices_at(self, candidate: Candidate) -> list[Price]:
        """Those above zero, of the model and of any that the request's `models` lets the upstream choose."""
        if not self._call.operation.is_billed:
            return []
        others = (serves(candidate.upstream, name) for name in self._call.body.get("models") or ())
        models = [model for model in (candidate.settings, *others) if not isinstance(model, str)]
        return [model.price for model in models if model.price and model.is_priced]
