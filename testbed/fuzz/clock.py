"""An event loop that never waits: when nothing is ready, its clock jumps to the next timer."""

import asyncio
import selectors


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise TimeoutError("every task is waiting, and nothing is left that could wake one")
        self.now += timeout
        return []


class HurriedLoop(asyncio.SelectorEventLoop):
    """It reads no socket, and has no threads."""

    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *arguments):
        async def run():
            return function(*arguments)

        return self.create_task(run())
