"""Sends one receiver its alerts, and tries again where that fails."""

import asyncio
import logging
import os
from collections import deque
from typing import NamedTuple

import aiohttp
from yarl import URL

from gateway.alerts.messages import Alert, request_for
from gateway.alerts.outbox import Claim, Outbox
from gateway.config.addresses import is_loopback_url
from gateway.config.schema import Receiver
from gateway.db.pool import Pool
from gateway.upstreams.http import proxy_for

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 10
_MAX_PAUSE_SECONDS = 60
_TRIES_WHEN_REFUSED = 5  # so that one alert which is never taken does not hold up the rest
_MAX_UNLOGGED = 20


class Failure(NamedTuple):
    reason: str  # without the URL, which is a secret
    is_refusal: bool = False


def host_of(receiver: Receiver) -> str:
    return URL(receiver.url).host_port_subcomponent or ""


async def post(receiver: Receiver, alert: Alert) -> Failure | None:
    body, headers = request_for(receiver, alert)
    try:
        proxy = None if is_loopback_url(receiver.url) else proxy_for(URL(receiver.url))
        async with (
            asyncio.timeout(_ANSWER_SECONDS),
            aiohttp.ClientSession() as session,
            session.post(receiver.url, data=body, headers=headers, proxy=proxy, allow_redirects=False) as response,
        ):
            status = response.status
    except TimeoutError:
        return Failure(f"did not answer within {_ANSWER_SECONDS} s")
    except (aiohttp.ClientSSLError, aiohttp.ClientConnectorDNSError) as error:
        return Failure(f"cannot be reached ({type(error).__name__})")
    except (aiohttp.ClientError, OSError, ValueError) as error:
        number = getattr(error, "errno", None)
        return Failure(f"cannot be reached ({os.strerror(number) if number else type(error).__name__})")
    return None if 200 <= status < 300 else Failure(f"answered {status}", status < 500 and status not in (408, 429))


class Sender:
    """`send_logged` and `send_unlogged` are called again and again, each by a task of its own."""

    def __init__(self, receiver: Receiver, pool: Pool) -> None:
        self.receiver = receiver
        self.unlogged: deque[Alert] = deque(maxlen=_MAX_UNLOGGED)  # about the log itself, so they cannot go through it
        self._pool = pool
        self._outbox = Outbox(receiver)
        self._unsettled: tuple[Claim, float | None] | None = None

    async def send_logged(self) -> None:
        await self._pool.write(self._outbox.subscribe)
        while True:
            if self._unsettled:  # it stays if this fails, so that an outage does not have the alert sent again
                await self._pool.write(self._outbox.settle, *self._unsettled)
                self._unsettled = None
            if (claim := await self._pool.write(self._outbox.claim)) is None:
                return
            self._unsettled = claim, await self._try(claim.alert, claim.tries)

    async def send_unlogged(self) -> None:
        while self.unlogged:
            alert, tries = self.unlogged.popleft(), 1
            while pause := await self._try(alert, tries):
                await asyncio.sleep(pause)
                tries += 1

    async def _try(self, alert: Alert, tries: int) -> float | None:
        """Returns the seconds until the next try, if there is to be one."""
        if (failure := await post(self.receiver, alert)) is None:
            return None
        is_last = failure.is_refusal and tries >= _TRIES_WHEN_REFUSED
        if is_last or tries == 1:
            fate = "is given up" if is_last else "will be tried again"
            log.warning("An alert of kind %s %s: %s %s", alert.kind, fate, host_of(self.receiver), failure.reason)
        return None if is_last else min(1 << (tries - 1), _MAX_PAUSE_SECONDS)
