"""A meter for a ledger in which each step is a round trip to the database."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from gateway.core.call import Call
from gateway.limits.ledger import Charge, Reservation, exceeded
from gateway.limits.meter import Meter, combined


class BatchingMeter(Meter):
    """Puts steps off, so as to ask for all of a request's limits at once.

    What is granted together would have been granted in turn. A refusal grants nothing, and the steps are then taken in
    turn after all. So a request gets the same answer as from `Meter`, and counts towards the same limits.
    """

    _steps: Sequence[Callable[[], Awaitable[None]]] = ()  # that were put off
    _wanted: Sequence[Reservation] = ()  # by those steps

    @property
    def has_deferred(self) -> bool:
        return bool(self._steps or self._deferred)

    async def admit(self, is_body_here: bool = False) -> None:
        if is_body_here:
            self._put_off(super().admit, self._owners.start_reservations)
        else:
            await super().admit()

    async def admit_call(self, call: Call, end_user: str | None) -> None:
        if self._deferred:  # which joins the later steps anyway
            await super().admit_call(call, end_user)
            return
        self._put_off(partial(super().admit_call, call, end_user), self._call_reservations(call, end_user))
        if self._steps and not (call.operation.is_billed and self.has_budget):
            await self._take_together(())

    async def take_deferred(self) -> None:
        if not (self._steps and await self._take_together(())):
            await super().take_deferred()

    async def reserve(self, billed: float, likely: float) -> None:
        if not (self._steps and await self._take_together(self._budget_reservations(billed, likely))):
            await super().reserve(billed, likely)

    async def flush_batched(self) -> None:
        for step in self._pop_steps():
            await step()

    def settle(self, charge: Charge) -> None:
        self._pop_steps()  # they refer to the meter, and that cycle would keep the request's body in memory
        super().settle(charge)

    def _put_off(self, step: Callable[[], Awaitable[None]], reservations: Sequence[Reservation]) -> None:
        if reservations or self._steps:
            self._steps, self._wanted = (*self._steps, step), combined(self._wanted, reservations)

    def _pop_steps(self) -> Sequence[Callable[[], Awaitable[None]]]:
        steps, self._steps, self._wanted = self._steps, (), ()
        return steps

    async def _take_together(self, more: Sequence[Reservation]) -> bool:
        """Says whether `more` was granted too. Where it was not, the steps have been taken without it."""
        reservations, steps = combined(self._wanted, more), self._pop_steps()
        balances = await self._ledger.take(self._request_id, reservations)
        if any(map(exceeded, reservations, balances)):
            for step in steps:
                await step()
            return False
        self._show(reservations, balances, is_granted=True)
        return True
