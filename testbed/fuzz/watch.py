"""Notices faults: an exception that a layer may not raise, a traceback in the process log, or a stall."""

import logging
import signal
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gateway

STALL_SECONDS = 1
_ROOT = Path(gateway.__file__).parent


class Fault(NamedTuple):
    kind: str  # the same for the same mistake: the exception, and where it was raised
    trace: str


class Stall(KeyboardInterrupt):
    """Of this class because asyncio lets it through."""


class _Tracebacks(logging.Handler):
    def __init__(self, errors):
        super().__init__()
        self._errors = errors

    def emit(self, record):
        if record.exc_info:
            self._errors.append(record.exc_info[1])


def fault_of(work: Callable[[], object], stall_seconds: float = STALL_SECONDS) -> Fault | None:
    """Do the work, and return its first fault. The time is the process's own on a CPU, so load does not count."""
    errors = []
    handler = _Tracebacks(errors)
    logging.root.addHandler(handler)
    previous = signal.signal(signal.SIGVTALRM, _stall)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, stall_seconds)
            work()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except (Exception, Stall) as error:
        errors.append(error)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
        logging.root.removeHandler(handler)
    return _described(errors[0]) if errors else None


def _stall(number, frame):
    raise Stall


def _described(error):
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(_ROOT)]
    place = f"{Path(own[-1].filename).relative_to(_ROOT)}:{own[-1].lineno} {own[-1].name}" if own else "a library"
    return Fault(f"{type(error).__name__} in {place}", "".join(traceback.format_exception(error, limit=-12))[-5000:])
