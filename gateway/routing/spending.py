"""Holds one request's choice of upstreams to its budgets, which fail closed: what has no price is not free."""

import math
from collections.abc import Callable

from gateway.audit.recorder import Recorder
from gateway.core.billing import tier_named
from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.limits.meter import BudgetRefusal, Meter
from gateway.prices.price_list import Tariff
from gateway.routing.backend import Member
from gateway.routing.model_settings import apply_settings
from gateway.routing.policy import Target


class Spending:
    __slots__ = (
        "_call",
        "_is_side_refused",
        "_meter",
        "_private_after",
        "_recorder",
        "_refusal",
        "_reserved_for",
        "_second_models",
        "_unpriced",
    )

    def __init__(
        self, call: Call, meter: Meter, recorder: Recorder, second_models: Callable[[Member], list[str]] | None = None
    ) -> None:
        self._call = call
        self._meter = meter
        self._recorder = recorder
        self._reserved_for: list[Target] = []
        self._second_models = second_models
        self._refusal: BudgetRefusal | None = None
        self._is_side_refused = False
        self._unpriced: str | None = None  # the first model that was passed over for want of a price
        self._private_after = math.inf  # the stage after which only private upstreams are left

    @property
    def refusal(self) -> ApiError | None:
        if self._refusal or self._unpriced is None:
            return self._refusal
        message = f"No price is known for the model '{self._unpriced}', so a budget cannot count it"
        return ApiError(403, message, "price_unknown", param="model")

    def rules_out(self, member: Member, stage: int) -> bool:
        """`stage` is the member's place in the plan."""
        if member.candidate.model == self._call.side:  # its fate says nothing of the model that was named
            is_refused = self._is_side_refused or self._refusal is not None
            return self._meter.has_budget and (
                self._unpriced_at(member) is not None or (is_refused and self._may_cost(member))
            )
        is_private, refusal = member.candidate.upstream.private, self._refusal
        if (is_private and not refusal) or not (self._call.operation.is_billed and self._meter.has_budget):
            return False
        if stage > self._private_after and not is_private:
            return True
        unpriced = self._unpriced_at(member)
        if unpriced is not None or (refusal and self._may_cost(member)):
            self._unpriced = self._unpriced or unpriced
            # Only a price in the file says that the operator has thought of where such a request goes instead.
            if not all(tariff and tariff.own for tariff in self._tariffs(member).values()):
                self._private_after = min(self._private_after, stage)
            return True
        # A budget that is only reserved will soon have room again. That is no reason to send a prompt outside.
        return bool(refusal and refusal.is_passing and not is_private)

    async def affordable(self, members: list[Member]) -> list[Member]:
        """For a call that is free, but whose prompt may go only where a billed call could."""
        if self._meter.has_budget:
            members = [each for each in members if self._unpriced_at(each) is None]
            if any(map(self._may_cost, members)):
                try:
                    await self._meter.reserve(billed=0, likely=0)
                except BudgetRefusal:
                    return [each for each in members if not self._may_cost(each)]
        return members

    def covers(self, members: list[Member]) -> bool:
        return not (self._meter.has_deferred or self._lacks_reservation(members))

    async def reserve_for(self, members: list[Member]) -> bool:
        """Reserve the likely cost at the dearest of them. After a refusal, `rules_out` says what is left."""
        if self._lacks_reservation(members):
            try:
                await self._reserve(members)
            except BudgetRefusal as refusal:
                if members[0].candidate.model == self._call.side:
                    self._is_side_refused = True
                else:
                    self._refusal = refusal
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
                self._refusal = None if refusal.is_passing else refusal

    def begin_attempt(self) -> None:
        """The reservation is this attempt's. Another attempt needs its own."""
        self._reserved_for = []

    def _lacks_reservation(self, members: list[Member]) -> bool:
        return (
            self._meter.has_budget
            and self._call.operation.is_billed
            and any(each.candidate.target not in self._reserved_for and self._may_cost(each) for each in members)
        )

    async def _reserve(self, members: list[Member]) -> None:
        costs, record, operation = [0.0], self._recorder.record, self._call.operation
        for member in members:
            body = apply_settings(self._call, member.candidate)[0]
            context_length = member.backend.capability("context_length", member.candidate.settings)
            likely = operation.count_units(body)
            likely.prompt = operation.likely_prompt_tokens(body)
            likely.completion += operation.likely_answer_tokens(body, context_length)
            likely.tier = tier_named(body.get("service_tier"))
            costs += (each.cost(likely, record.started_at) for each in self._tariffs(member).values() if each)
        await self._meter.reserve(billed=record.cost or 0, likely=max(costs))

    def _unpriced_at(self, member: Member) -> str | None:
        """A model that the call could use there at a cost which nobody would learn."""
        if member.backend.needs_prices:
            return next((name for name, tariff in self._tariffs(member).items() if tariff is None), None)
        return None

    def _may_cost(self, member: Member) -> bool:
        is_private = member.candidate.upstream.private
        return any(not tariff.is_free if tariff else not is_private for tariff in self._tariffs(member).values())

    def _tariffs(self, member: Member) -> dict[str, Tariff | None]:
        """Of the model, and of any other that the request lets the upstream use, such as an advisor."""
        names = [member.candidate.model, *(self._call.body.get("models") or ())]
        if self._second_models:
            names += self._second_models(member)
        return {name: member.backend.prices.tariff(name) for name in names}
