"""A meter for a ledger in which each step is a round trip to the database."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from gateway.core.call import Call
from gateway.limits.ledger import Charge, Demand, exceeded
from gateway.limits.meter import Meter, combined


class BatchingMeter(Meter):
    """Puts steps off, so as to ask for all of a request's limits at once.

    What is granted together would have been granted in turn. A refusal grants nothing, and the steps are then taken in
    turn after all. So a request gets the same answer as from `Meter`, and counts towards the same limits.
    """

    _steps: Sequence[Callable[[], Awaitable[None]]] = ()  # that were put off
    _wanted: Sequence[Demand] = ()  # by those steps

    @property
    def has_deferred(self) -> bool:
        return bool(self._steps or self._deferred)

    async def admit(self, is_body_here: bool = False) -> None:
        if is_body_here:
            self._put_off(super().admit, self._owners.start_demands)
        else:
            await super().admit()

    async def admit_call(self, call: Call, end_user: str | None) -> None:
        if self._deferred:  # which joins the later steps anyway
            await super().admit_call(call, end_user)
            return
        self._put_off(partial(super().admit_call, call, end_user), self._call_demands(call, end_user))
        if self._steps and not (call.operation.is_billed and self.has_budget):
            await self._take_together(())

    async def take_deferred(self) -> None:
        if not (self._steps and await self._take_together(())):
            await super().take_deferred()

    async def reserve(self, billed: float, likely: float) -> None:
        if not (self._steps and await self._take_together(self._budget_demands(billed, likely))):
            await super().reserve(billed, likely)

    async def catch_up(self) -> None:
        for step in self._pop_steps():
            await step()

    def settle(self, charge: Charge) -> None:
        self._pop_steps()  # they refer to the meter, and that cycle would keep the request's body in memory
        super().settle(charge)

    def _put_off(self, step: Callable[[], Awaitable[None]], demands: Sequence[Demand]) -> None:
        if demands or self._steps:
            self._steps, self._wanted = (*self._steps, step), combined(self._wanted, demands)

    def _pop_steps(self) -> Sequence[Callable[[], Awaitable[None]]]:
        steps, self._steps, self._wanted = self._steps, (), ()
        return steps

    async def _take_together(self, more: Sequence[Demand]) -> bool:
        """Says whether `more` was granted too. Where it was not, the steps have been taken without it."""
        demands, steps = combined(self._wanted, more), self._pop_steps()
        standings = await self._ledger.take(self._request_id, demands)
        if any(map(exceeded, demands, standings)):
            for step in steps:
                await step()
            return False
        for demand, standing in zip(demands, standings, strict=True):
            self._show(demand, standing, is_granted=True)
        return True
