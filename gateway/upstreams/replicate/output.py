"""Follows a Replicate prediction to its end: by its stream where it has one, and otherwise by polling."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from yarl import URL

from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json, loads_or_none
from gateway.core.normalise import is_count
from gateway.core.sse import SseDecoder, SseEvent, parse_event
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import Endpoint, parse_object, read_body, read_error, read_some, retry_after_of
from gateway.upstreams.http_connection import Response
from gateway.upstreams.text import TextAnswer, report_usage

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 0.5
_POLL_SECONDS = 15
_POLL_TRIES = 5
_METRICS_SECONDS = 2
_TERMINAL = ("succeeded", "failed", "canceled", "aborted")
_PASSING = (Fault.CONNECT, Fault.STALE, Fault.RESET, Fault.RATE_LIMITED, Fault.UNAVAILABLE, Fault.SERVER_ERROR)
_CONTEXT_OVERFLOW = re.compile(r"E1002|prompt is too long|maximum context length", re.IGNORECASE)
# Stands in for a carriage return while events are decoded. It never occurs in UTF-8.
_KEPT_CR = b"\xff"


async def refusal(http: Endpoint, response: Response) -> UpstreamError:
    body = await read_error(response)
    seconds = body.get("retry_after") if isinstance(body, dict) else None
    is_given = isinstance(seconds, int | float) and 0 <= seconds <= 86400
    return http.error(response.status, body, seconds if is_given else retry_after_of(response))


class PredictionReader:
    def __init__(self, http: Endpoint, exchange: Exchange, answer: TextAnswer, prediction: Json) -> None:
        self._http = http
        self._exchange = exchange
        self._answer = answer
        self._prediction = prediction
        self._path = f"/v1/predictions/{prediction['id']}"
        self._pieces: list[str] = []
        self._piece_count = 0
        self._stream_url = _stream_url(prediction)
        self._stream_is_done = False

    @property
    def is_running(self) -> bool:
        return not self._stream_is_done and self._prediction.get("status") not in _TERMINAL

    async def follow(self) -> None:
        """Pass the text on until the prediction has succeeded or a stop sequence has matched."""
        pause = _FIRST_PAUSE
        while not await self._take_prediction():
            # A slow start loses its stream, so that is opened again. After a later cut, polling takes over.
            if self._stream_url and not self._pieces:
                await self._listen(self._stream_url)
                if self._stream_is_done or self._answer.has_stopped:
                    return
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            self._prediction = await self._poll()

    async def finish(self, token_limit: float | None) -> None:
        if self._stream_is_done:
            await self._exchange.flush()
            await self._await_metrics()
        metrics = self._prediction.get("metrics")
        counts: Json = metrics if isinstance(metrics, dict) else {}
        read = counts.get("input_token_count", counts.get("token_input_count"))
        written: Any = counts.get("output_token_count", counts.get("token_output_count"))
        report_usage(self._exchange, (read, written))
        # There is no finish reason. Without metrics, each piece is known to be at least one token.
        tokens = written if is_count(written) else self._piece_count
        self._answer.finish(token_limit is not None and tokens >= token_limit)

    async def _take_prediction(self) -> bool:
        """Pass on what the prediction holds beyond the text so far, and say whether the answer is whole."""
        status = self._prediction.get("status")
        if status in _TERMINAL and status != "succeeded":
            raise self._failure(status, self._prediction.get("error"))
        pieces = _pieces_of(self._prediction)
        text, so_far = "".join(pieces), "".join(self._pieces)
        if text.startswith(so_far):
            self._add(text[len(so_far) :])
            self._piece_count = sum(map(bool, pieces))
        elif status == "succeeded" or not so_far.startswith(text):
            raise UpstreamError(Fault.BAD_REPLY, "changed the output that it had already sent", resumable=False)
        if len(text) > len(so_far):
            await self._exchange.flush()
        return status == "succeeded" or self._answer.has_stopped

    def _add(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            self._piece_count += 1
            self._answer.add(piece)

    async def _listen(self, url: URL) -> None:
        headers = {"Accept": "text/event-stream", "Cache-Control": "no-store"}
        try:
            response = await self._http.request("GET", url, connect=self._exchange.timeouts.connect, headers=headers)
        except UpstreamError:
            self._stream_url = None
            return
        async with response:
            if response.status != 200:
                self._stream_url = None
                return
            decoder = _ExactDecoder(self._exchange.max_bytes)
            while data := await _read_or_end(response):
                count = self._piece_count
                for event in decoder.feed(data):
                    self._take_event(event)
                    if self._stream_is_done or self._answer.has_stopped:
                        return
                if self._piece_count > count:
                    await self._exchange.flush()

    def _take_event(self, event: SseEvent) -> None:
        if event.name == "output":
            self._add(event.data.decode(errors="replace"))
        elif event.name in ("error", "done"):
            parsed = loads_or_none(event.data)
            fields = parsed if isinstance(parsed, dict) else {}
            if event.name == "error":
                raise self._failure("failed", fields.get("detail") or event.data.decode(errors="replace"))
            self._stream_is_done = True
            if reason := fields.get("reason"):
                raise self._failure("canceled" if reason == "canceled" else "failed", None)

    async def _await_metrics(self) -> None:
        """The prediction's record can lag behind its stream. The answer is not held up for long by that."""
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(_METRICS_SECONDS):
                self._prediction = await self._poll()
                while self._prediction.get("status") not in _TERMINAL:
                    await asyncio.sleep(_FIRST_PAUSE * 2)
                    self._prediction = await self._poll()
        status = self._prediction.get("status")
        if status == "succeeded":
            # The stream has vouched for its text, so only words that it lost are a reason to doubt it.
            text, so_far = "".join(_pieces_of(self._prediction)), "".join(self._pieces)
            if text.startswith(so_far) or (text and text.split() != so_far.split()):
                await self._take_prediction()
        elif status in _TERMINAL:
            raise self._failure(status, self._prediction.get("error"))

    async def _poll(self) -> Json:
        tries = 0
        while True:
            tries += 1
            try:
                return await self._get_prediction()
            except UpstreamError as error:
                if error.fault not in _PASSING or tries == _POLL_TRIES:
                    # Whatever the status, this is neither a missing model nor a fault of the client.
                    message = f"{error.message} when asked about its prediction"
                    raise UpstreamError(Fault.SERVER_ERROR, message, error.detail) from None
                await asyncio.sleep(error.retry_after or _FIRST_PAUSE * 2**tries)

    async def _get_prediction(self) -> Json:
        try:
            async with asyncio.timeout(_POLL_SECONDS), await self._http.request("GET", self._path) as response:
                if response.status != 200:
                    raise await refusal(self._http, response)
                return parse_object(await read_body(response, prediction_bytes(self._exchange)))
        except TimeoutError:
            raise UpstreamError(Fault.UNAVAILABLE, "did not answer") from None

    def _failure(self, status: Any, reason: Any) -> UpstreamError:
        detail = self._http.redact(str(reason)) if reason else None
        if status != "failed":
            return UpstreamError(Fault.SERVER_ERROR, "cancelled its prediction", detail)
        fault = Fault.CONTEXT if _CONTEXT_OVERFLOW.search(detail or "") else Fault.SERVER_ERROR
        return UpstreamError(fault, "reported a failed prediction", detail)


def prediction_bytes(exchange: Exchange) -> int:
    """The most that a prediction may weigh: beside the output, its `input` and `logs` repeat the prompt."""
    return 4 * exchange.max_bytes + 65536


class _ExactDecoder:
    """Output is sent unescaped, so in a stream whose lines end in LF, a carriage return is the model's own."""

    def __init__(self, max_bytes: int) -> None:
        self._decoder = SseDecoder(max_bytes)
        self._ends_lines_with_lf: bool | None = None

    def feed(self, data: bytes) -> list[SseEvent]:
        if self._ends_lines_with_lf is None and (ending := re.search(b"[\r\n]", data)):
            self._ends_lines_with_lf = ending[0] == b"\n"
        frames = self._decoder.feed(data.replace(b"\r", _KEPT_CR) if self._ends_lines_with_lf else data)
        events = filter(None, map(parse_event, frames))
        return [event._replace(data=event.data.replace(_KEPT_CR, b"\r")) for event in events]


async def _read_or_end(response: Response) -> bytes:
    try:
        return await read_some(response)
    except UpstreamError:
        return b""  # the prediction runs on, whatever became of its stream


def _pieces_of(prediction: Json) -> list[str]:
    output = prediction.get("output")
    pieces = output if isinstance(output, list) else [] if output is None else [output]
    if not all(isinstance(piece, str) for piece in pieces):
        raise UpstreamError(Fault.BAD_REPLY, "gave an output that is not text")
    return pieces


def _stream_url(prediction: Json) -> URL | None:
    try:
        url = URL(prediction["urls"]["stream"], encoded=True)
        host = (url.raw_host or "").encode("idna")  # raises where the resolver would
        return url if url.scheme in ("http", "https") and host and url.port and "@" not in url.raw_authority else None
    except (TypeError, LookupError, ValueError):
        return None
