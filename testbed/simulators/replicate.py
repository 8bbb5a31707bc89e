"""A simulator of Replicate's HTTP API for language models."""

import asyncio
import re
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from aiohttp import web

from testbed.simulators.common import (
    ANSWER_TOKENS,
    SeenRequest,
    compact_json,
    drop_connection,
    open_event_stream,
    record_into,
    tokenize,
)
from testbed.simulators.replicate_models import Model, PredictionError, catalogue, invalid_field
from testbed.simulators.replicate_prediction import Prediction

CREATE_FIELDS = {"input", "stream", "webhook", "webhook_events_filter"}
DURATION = re.compile(r"(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s?)?")
STREAM_ROUTE = "/v1/streams/{id}"


class Problem(Exception):
    def __init__(self, status: int, detail: str = "The requested resource could not be found.", **extra: Any) -> None:
        self.body = {"detail": detail, "status": status, **extra}


@dataclass
class ReplicateSimulator:
    """Set attributes at any time. Tokens and outcome are read when a prediction is created."""

    token: str = "r8_simulated"
    models: dict[str, Model] = field(default_factory=catalogue)
    deployments: dict[str, str] = field(default_factory=lambda: {"acme/production": "meta/meta-llama-3-8b-instruct"})

    tokens: list[str] = field(default_factory=lambda: list(ANSWER_TOKENS))
    output_as_string: bool = False
    metric_names: tuple[str, str] | None = ("input_token_count", "output_token_count")
    outcome: str = "succeeded"  # or failed, canceled, aborted
    outcome_after: int = 0  # tokens emitted before a failed or canceled outcome
    error: str = "CUDA out of memory"

    create_delay: float = 0  # the prediction already runs, but its creator has no reply yet
    start_delay: float = 0
    token_delay: float = 0
    time_scale: float = 1  # real seconds for each second of `Prefer: wait` and `Cancel-After`
    wait_ends_processing: bool = True  # a blocking reply has the whole answer, but no metrics or final status

    offers_stream: bool = True
    stream_origin: str | None = None  # where the test serves `stream_app()`
    stream_cuts: list[int] = field(default_factory=list)  # per connection: output events sent before it ends early
    cuts_abruptly: bool = False  # drop the connection instead of ending the body
    honours_last_event_id: bool = True  # otherwise every connection replays from the start

    # Statuses with which the next calls of each kind are refused, one each.
    create_errors: list[int] = field(default_factory=list)
    poll_errors: list[int] = field(default_factory=list)
    cancel_errors: list[int] = field(default_factory=list)
    stream_errors: list[int] = field(default_factory=list)
    lookup_errors: list[int] = field(default_factory=list)
    retry_after: int = 1

    requests: list[SeenRequest] = field(default_factory=list)
    stream_origin_requests: list[SeenRequest] = field(default_factory=list)
    predictions: list[Prediction] = field(default_factory=list)
    _tasks: list[asyncio.Task] = field(default_factory=list, repr=False)

    def app(self) -> web.Application:
        app = web.Application(
            middlewares=[record_into(self.requests), _report_problems, self._authenticate], client_max_size=2**26
        )
        app.add_routes(
            [
                web.get("/v1/account", self._get_account),
                web.get("/v1/models/{owner}/{name}", self._get_model),
                web.get("/v1/models/{owner}/{name}/versions", self._list_versions),
                web.get("/v1/models/{owner}/{name}/versions/{version}", self._get_version),
                web.get("/v1/deployments/{owner}/{name}", self._get_deployment),
                web.post("/v1/models/{owner}/{name}/predictions", self._create_on_official_model),
                web.post("/v1/deployments/{owner}/{name}/predictions", self._create_on_deployment),
                web.post("/v1/predictions", self._create_on_version),
                web.get("/v1/predictions/{id}", self._poll),
                web.post("/v1/predictions/{id}/cancel", self._cancel),
                web.get(STREAM_ROUTE, self._stream, name="stream"),
            ]
        )
        app.on_cleanup.append(self._stop_tasks)
        return app

    def stream_app(self) -> web.Application:
        """The separate host that streams come from."""
        app = web.Application(middlewares=[record_into(self.stream_origin_requests), _report_problems])
        app.router.add_get(STREAM_ROUTE, self._stream)
        return app

    @web.middleware
    async def _authenticate(self, request: web.Request, handler):
        authorized = request.headers.get("Authorization") in (f"Bearer {self.token}", f"Token {self.token}")
        if not authorized and request.match_info.route.name != "stream":
            raise Problem(401, "You did not pass a valid authentication token", title="Unauthenticated")
        return await handler(request)

    def _refuse_if_planned(self, statuses: list[int]) -> None:
        if not statuses:
            return
        status = statuses.pop(0)
        if status == 429:
            detail = f"Request was throttled. Your rate limit resets in ~{self.retry_after}s."
            raise Problem(429, detail, retry_after=self.retry_after)
        raise Problem(status, HTTPStatus(status).description, title=HTTPStatus(status).phrase)

    async def _get_account(self, request: web.Request) -> web.Response:
        return web.json_response({"type": "organization", "username": "acme", "name": "Acme", "github_url": None})

    async def _get_model(self, request: web.Request) -> web.Response:
        self._refuse_if_planned(self.lookup_errors)
        return web.json_response(_named_in_path(request, self.models).document())

    async def _list_versions(self, request: web.Request) -> web.Response:
        model = _named_in_path(request, self.models)
        if model.official:
            raise Problem(404)
        return web.json_response({"next": None, "previous": None, "results": [model.version_document()]})

    async def _get_version(self, request: web.Request) -> web.Response:
        self._refuse_if_planned(self.lookup_errors)
        model = _named_in_path(request, self.models)
        if request.match_info["version"] != model.version:
            raise Problem(404)
        return web.json_response(model.version_document())

    async def _get_deployment(self, request: web.Request) -> web.Response:
        self._refuse_if_planned(self.lookup_errors)
        model = self.models[_named_in_path(request, self.deployments)]
        release = {
            "number": 1,
            "model": model.name,
            "version": model.version,
            "created_at": "2024-01-01T00:00:00.000000Z",
            "created_by": {"type": "organization", "username": "acme", "name": "Acme", "github_url": None},
            "configuration": {"hardware": "gpu-t4", "min_instances": 0, "max_instances": 1},
        }
        return web.json_response({**request.match_info, "current_release": release})

    async def _create_on_official_model(self, request: web.Request) -> web.Response:
        model = _named_in_path(request, self.models)
        if not model.official:
            raise Problem(404)
        return await self._create(request, await _read_body(request, CREATE_FIELDS), model, "hidden")

    async def _create_on_deployment(self, request: web.Request) -> web.Response:
        model = self.models[_named_in_path(request, self.deployments)]
        return await self._create(request, await _read_body(request, CREATE_FIELDS), model, model.version)

    async def _create_on_version(self, request: web.Request) -> web.Response:
        body = await _read_body(request, CREATE_FIELDS | {"version"})
        for model in self.models.values():
            if body.get("version") in (model.version, f"{model.name}:{model.version}"):
                return await self._create(request, body, model, model.version)
            if model.official and body.get("version") == model.name:
                return await self._create(request, body, model, "hidden")
        detail = "The specified version does not exist (or perhaps you don't have permission to use it?)"
        raise Problem(422, detail, title="Invalid version or not permitted")

    async def _create(self, request: web.Request, body: dict[str, Any], model: Model, version: str) -> web.Response:
        self._refuse_if_planned(self.create_errors)
        _refuse_invalid(model.invalid_fields(body["input"]))
        wait, deadline = _preferred_wait(request), _cancel_after(request)

        prediction = Prediction(model, version, body["input"])
        origin = request.url.origin()
        prediction.urls = {
            "get": f"{origin}/v1/predictions/{prediction.id}",
            "cancel": f"{origin}/v1/predictions/{prediction.id}/cancel",
            "web": f"{origin}/p/{prediction.id}",
        }
        if self.offers_stream:
            prediction.urls["stream"] = f"{self.stream_origin or origin}{STREAM_ROUTE.format(id=prediction.id)}"
        self.predictions.append(prediction)
        status, document = 201, prediction.document()
        headers = {"ratelimit-remaining": "599", "ratelimit-reset": "1"}
        self._spawn(self._run(prediction, list(self.tokens), self.outcome))
        if deadline:
            self._spawn(self._expire(prediction, deadline))

        await asyncio.sleep(self.create_delay)
        if wait:
            headers["Preference-Applied"] = f"wait={wait}"
            with suppress(TimeoutError):
                await asyncio.wait_for(prediction.until(lambda: prediction.finished), wait * self.time_scale)
            if not prediction.finished:
                status = 202  # and still `starting`, even if it runs
            elif prediction.status == "succeeded" and self.wait_ends_processing:
                document |= {"status": "processing", "output": self._describe(prediction)["output"]}
            else:
                document = self._describe(prediction)
        return web.json_response(document, status=status, headers=headers)

    def _spawn(self, work: Coroutine) -> None:
        self._tasks.append(asyncio.create_task(work))

    async def _stop_tasks(self, app: web.Application) -> None:
        for task in self._tasks:
            task.cancel()
        for task in self._tasks:
            with suppress(asyncio.CancelledError):
                await task

    async def _run(self, prediction: Prediction, tokens: list[str], outcome: str) -> None:
        await asyncio.sleep(self.start_delay)
        if outcome == "aborted":
            prediction.finish("aborted")
            return
        prediction.start()
        model = prediction.model
        try:
            given = model.understood(prediction.input)
            prediction.prompt = model.format_prompt(given)
            tokens = _before_stop(tokens[: model.token_limit(given)], model.stop_sequences(given))
        except PredictionError as error:
            prediction.finish("failed", str(error))
            return
        if model.answers_messages_with_json and given.get("messages"):
            choice = {"index": 0, "message": {"role": "assistant", "content": "".join(tokens)}, "finish_reason": "stop"}
            tokens = [compact_json({"object": "chat.completion", "choices": [choice]})]
        for piece in tokens if outcome == "succeeded" else tokens[: self.outcome_after]:
            await asyncio.sleep(self.token_delay)
            prediction.emit(piece)
        prediction.finish(outcome, self.error if outcome == "failed" else None)

    async def _expire(self, prediction: Prediction, seconds: int) -> None:
        await asyncio.sleep(seconds * self.time_scale)
        prediction.finish("canceled" if prediction.started_at else "aborted")

    def _describe(self, prediction: Prediction) -> dict[str, Any]:
        document = prediction.document()
        if self.output_as_string and prediction.output:
            document["output"] = "".join(prediction.output)
        if prediction.status == "succeeded" and self.metric_names:
            counts = len(tokenize(prediction.prompt)), len(prediction.output)
            document["metrics"].update(zip(self.metric_names, counts, strict=True))
        return document

    def _find_prediction(self, request: web.Request) -> Prediction:
        for prediction in reversed(self.predictions):
            if prediction.id == request.match_info["id"]:
                return prediction
        raise Problem(404)

    async def _poll(self, request: web.Request) -> web.Response:
        self._refuse_if_planned(self.poll_errors)
        return web.json_response(self._describe(self._find_prediction(request)))

    async def _cancel(self, request: web.Request) -> web.Response:
        self._refuse_if_planned(self.cancel_errors)
        prediction = self._find_prediction(request)
        prediction.finish("canceled")
        return web.json_response(self._describe(prediction))

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        self._refuse_if_planned(self.stream_errors)
        prediction = self._find_prediction(request)
        last_seen = request.headers.get("Last-Event-ID") if self.honours_last_event_id else None
        position = int(last_seen.rpartition(":")[2]) + 1 if last_seen else 0
        cut_at = position + self.stream_cuts.pop(0) if self.stream_cuts else None
        epoch = int(prediction.created_at.timestamp())

        def has_news() -> bool:
            return position < len(prediction.output) or prediction.finished

        response = await open_event_stream(request)
        await response.write(b": hi\n\n")
        while position != cut_at:
            await prediction.until(has_news)
            if position >= len(prediction.output):
                break
            await response.write(_event("output", prediction.output[position], f"{epoch}:{position}"))
            position += 1

        if cut_at is not None:
            if self.cuts_abruptly:
                await drop_connection(request)
        elif prediction.status == "succeeded":
            await response.write(_event("done", "{}"))
        elif prediction.status == "failed":
            await response.write(_event("error", compact_json({"detail": prediction.error}), f"{epoch}:{position}"))
            await response.write(_event("done", '{"reason": "error"}'))
        else:
            await response.write(_event("done", '{"reason": "canceled"}'))
        return response


@web.middleware
async def _report_problems(request: web.Request, handler):
    try:
        return await handler(request)
    except web.HTTPNotFound:
        body = Problem(404).body
    except Problem as problem:
        body = problem.body
    return web.json_response(body, status=body["status"], content_type="application/problem+json")


def _named_in_path(request: web.Request, known: dict[str, Any]) -> Any:
    name = "{owner}/{name}".format_map(request.match_info)
    if name not in known:
        raise Problem(404)
    return known[name]


async def _read_body(request: web.Request, allowed: set[str]) -> dict[str, Any]:
    try:
        body = await request.json()
    except ValueError:
        raise Problem(400, "Failed to parse request body as JSON") from None
    if not isinstance(body, dict) or not isinstance(body.get("input"), dict):
        _refuse_invalid([invalid_field("required", "", "input is required")])
    _refuse_invalid(
        [
            invalid_field("additional_property_not_allowed", "", f"Additional property {name} is not allowed")
            for name in sorted(body.keys() - allowed)
        ]
    )
    return body


def _refuse_invalid(fields: list[dict[str, str]]) -> None:
    if fields:
        lines = (": ".join(filter(None, (entry["field"], entry["description"]))) for entry in fields)
        detail = "".join(f"- {line}\n" for line in lines)
        raise Problem(422, detail, title="Input validation failed", invalid_fields=fields)


def _preferred_wait(request: web.Request) -> int | None:
    name, _, seconds = request.headers.get("Prefer", "").partition("=")
    if name != "wait":
        return None
    seconds = seconds or "60"
    if not seconds.isdecimal() or not 1 <= int(seconds) <= 60:
        raise Problem(422, "Prefer: wait takes 1 to 60 seconds")
    return int(seconds)


def _cancel_after(request: web.Request) -> int | None:
    if "Cancel-After" not in request.headers:
        return None
    if match := DURATION.fullmatch(request.headers["Cancel-After"]):
        hours, minutes, seconds = map(int, match.groups("0"))
        if 5 <= (total := hours * 3600 + minutes * 60 + seconds) <= 24 * 3600:
            return total
    raise Problem(422, "Cancel-After takes a duration between 5s and 24h")


def _before_stop(tokens: list[str], stops: list[str]) -> list[str]:
    text = "".join(tokens)
    found = [text.index(stop) for stop in stops if stop in text]
    if not found:
        return tokens
    kept, room = [], min(found)
    for token in tokens:
        if room > 0:
            kept.append(token[:room])
        room -= len(token)
    return kept


def _event(name: str, data: str, event_id: str | None = None) -> bytes:
    lines = [f"event: {name}", *([f"id: {event_id}"] if event_id else [])]
    lines += [f"data: {line}" for line in data.split("\n")]
    return ("\n".join(lines) + "\n\n").encode()
