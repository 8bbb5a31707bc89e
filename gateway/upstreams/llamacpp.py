"""llama.cpp's server: OpenAI's format, with a few habits of its own."""

import re
from collections.abc import Coroutine
from typing import Any

from gateway.config.schema import Capabilities, Model
from gateway.core.call import stops_of, text_of
from gateway.core.call_ids import with_original_ids
from gateway.core.errors import Fault, UpstreamError, not_in_format, unsupported
from gateway.core.fields import typed_at
from gateway.core.jsonio import Json, dumps, loads, loads_or_none
from gateway.core.normalise import MALFORMED, is_count
from gateway.prompts.stops import StopMatcher
from gateway.upstreams.base import CAN_PREFILL, ProbeResult, require_features
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import Endpoint, parse_object, read_body, read_error
from gateway.upstreams.openai import OpenAi
from gateway.upstreams.parameters import REPEAT_NAMES, take_prefill_flags
from gateway.upstreams.text import TextLogprobs

_NATIVE_KINDS = ("infill", "tokenization", "detokenization")  # their routes are not under /v1
# Another upstream may be able to do these.
_UNSUPPORTED = re.compile(
    r"(image|audio) input is not supported|requires --jinja|prefill is incompatible with|schema conversion failed"
)
# From a router, as a 400.
_NO_MODEL = re.compile(r"model '.*' not found|model is not loaded", re.DOTALL)
# It answers these with 500, though it is healthy and the request is at fault.
_CLIENT_FAULT = re.compile(r"Failed to parse (messages|tools|tool call arguments)|Jinja Exception|Failed to load image")
_RECORDED_FIELDS = ("content", "stop_type", "tokens_evaluated", "tokens_predicted", "timings/cache_n")
# Any escape but that of a special character, and any escape inside a class.
_UNREADABLE_ESCAPE = re.compile(r"\\[^.^$()|{}*+?\[\]]|\[[^\[\]\\]*\\")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_MAX_PROPS_BYTES = 4 * 2**20


class LlamaCpp(OpenAi):
    is_self_hosted = True
    main_routes = ("/v1/chat/completions", "/v1/embeddings")
    routes_start_at_root = True
    prefix = "/v1"
    kinds = ("chat", "completion", "embedding", "token_count", "rerank", "transcription", *_NATIVE_KINDS)
    _router: "_Router | None" = None  # where the server is a router
    _is_asleep = False

    def capabilities_of(self, model: Model) -> Capabilities:
        return (self._router and self._router.known(model.name)) or CAN_PREFILL

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        return "files" if "files" in features else None

    def answer(self, exchange: Exchange) -> Coroutine[Any, Any, None]:
        if exchange.call.kind == "token_count":
            return self._count_tokens(exchange)
        if self._router and exchange.body.get("tools") and not self._router.known(exchange.body["model"]):
            return self._answer_once_described(self._router, exchange)
        return self._answer(exchange)

    def _answer(self, exchange: Exchange) -> Coroutine[Any, Any, None]:
        body = exchange.body
        if exchange.call.kind == "completion" and (
            body.get("echo") or body.get("suffix") or body.get("logprobs") is not None
        ):
            return OpenAi.answer(_Completing(self, body), exchange)
        if exchange.call.reports_stop and self._can_stream_plainly(body):
            return OpenAi.answer(_Stopping(self, stops_of(body)), exchange)
        return super().answer(exchange)

    async def pass_through(self, exchange: Exchange, path: str) -> None:
        call = exchange.call
        if call.kind == "infill":
            rephrase_infill(exchange)
        await super().pass_through(exchange, call.operation.path if call.kind in _NATIVE_KINDS else path)

    def _can_stream_plainly(self, body: Json) -> bool:
        """The operator's settings can rule out one stream of plain text with running counts."""
        is_plain = (body.get("n") or 1) == 1 and not body.get("logprobs")
        return is_plain and {"stream", "timings_per_token"}.isdisjoint(self.config.drop_params)

    def prepare(self, exchange: Exchange) -> None:
        body = exchange.body
        if exchange.call.kind == "chat":
            rephrase_chat(exchange)
        has_one_text = exchange.call.kind == "chat" or type(body.get("prompt")) is str
        if exchange.is_preemptible and has_one_text and self._can_stream_plainly(body):
            body["stream"] = True  # otherwise it looks only once a second whether its client has gone
        super().prepare(exchange)
        for name, own_name in REPEAT_NAMES.items():
            if name in body:
                value = body.pop(name)
                if body.setdefault(own_name, value) != value:
                    exchange.dropped.append(name)

    def normalise(self, data: Json, exchange: Exchange) -> bool:
        timings = data.get("timings")
        if type(timings) is dict and not data.get("usage"):
            cached, read, written = timings.get("cache_n", 0), timings.get("prompt_n"), timings.get("predicted_n")
            if all(map(is_count, (cached, read, written))):
                details = {"cached_tokens": cached}
                usage = {"prompt_tokens": cached + read, "completion_tokens": written, "prompt_tokens_details": details}
                data["usage"] = usage
                return True
        return False

    def error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
        error = super().error(status, body, retry_after)
        if status == 501 or (status in (400, 500) and _UNSUPPORTED.search(error.detail or "")):
            error.fault = Fault.UNSUPPORTED
        elif status == 400 and _NO_MODEL.fullmatch(error.detail or ""):
            error.fault = Fault.NOT_FOUND
        elif status == 500 and _CLIENT_FAULT.search(error.detail or ""):
            error.fault, error.status = Fault.BAD_REQUEST, 400
        return error

    async def probe(self) -> ProbeResult:
        await self.http.lookup("/health")
        try:
            props = await self.http.lookup("/props")
        except UpstreamError as error:
            if error.status is None or error.fault is Fault.UNAUTHORIZED:
                raise
            return ProbeResult()
        self._is_asleep = bool(typed_at(props, bool, "is_sleeping"))
        if typed_at(props, str, "role") != "router":
            self._router = None
            return ProbeResult(typed_at(props, int, "total_slots") or None, capabilities_in(props))
        self._router = self._router or _Router(self.http)
        await self._router.refresh()
        return ProbeResult()

    async def missing_models(self) -> list[str]:
        """A server with one model takes any name."""
        return [name for name in self.mapped_names if self._router and not self._router.has(name)]

    async def _answer_once_described(self, router: "_Router", exchange: Exchange) -> None:
        """A model without tools would ignore them. Asking loads it, as this request is about to."""
        await router.learn(exchange.body["model"], may_load=True, connect=exchange.timeouts.connect)
        require_features(exchange, self.config, self.capabilities_of(exchange.model))
        await self._answer(exchange)

    async def _count_tokens(self, exchange: Exchange) -> None:
        if self._is_asleep:
            raise UpstreamError(Fault.UNSUPPORTED, "would have to load its model to count tokens")
        url = self.http.url("/v1/messages/count_tokens").update_query(autoload="false")
        asking = self.http.request("POST", url, count_body(exchange), connect=exchange.timeouts.connect, fresh=True)
        exchange.was_sent = True
        async with await asking as response:
            exchange.status = response.status
            if response.status != 200:
                # The gateway then estimates. A refusal here must not count against the model's health.
                detail = self.error(response.status, await read_error(response)).detail
                raise UpstreamError(Fault.UNSUPPORTED, "did not count the tokens", detail, status=response.status)
            exchange.set_reply(parse_object(await read_body(response, exchange.max_bytes)))


class _Editing(LlamaCpp):
    """Serves one call, and edits each choice of its reply or chunks."""

    def normalise(self, data: Json, exchange: Exchange) -> bool:
        super().normalise(data, exchange)
        try:
            for choice in data.get("choices") or ():
                self._edit(choice)
        except MALFORMED:
            raise not_in_format("OpenAI's") from None
        return True

    def _edit(self, choice: Json) -> None:
        raise NotImplementedError


class _Completing(_Editing):
    """The server ignores `echo`, `suffix` and `logprobs: 0`, and gives logprobs in the shape of a chat's."""

    def __init__(self, adapter: LlamaCpp, body: Json) -> None:
        vars(self).update(vars(adapter))
        if body.get("suffix"):
            raise unsupported("suffix")
        self._echoes = bool(body.pop("echo", False))
        if self._echoes and body.get("logprobs") is not None:
            raise unsupported("the prompt's logprobs (echo with logprobs)")
        prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
        is_text = all(isinstance(prompt, str) for prompt in prompts)
        if self._echoes and not is_text:
            raise unsupported("echo with token ids as the prompt")
        self._prompts: list[str] = prompts if is_text else []
        self._choices_of_a_prompt = body.get("n") or 1
        self._hides_alternatives = body.get("logprobs") == 0
        if self._hides_alternatives:
            body["logprobs"] = 1
        self._begun: dict[int, TextLogprobs] = {}

    def _edit(self, choice: Json) -> None:
        index = choice.get("index") or 0
        if index not in self._begun:
            prompt = self._prompts[index // self._choices_of_a_prompt] if self._prompts else ""
            self._begun[index] = TextLogprobs(len(prompt))
            if self._echoes:
                choice["text"] = prompt + choice["text"]
        if (tokens := (choice.get("logprobs") or {}).get("content")) is not None:
            if self._hides_alternatives:
                tokens = [token | {"top_logprobs": []} for token in tokens]
            choice["logprobs"] = self._begun[index].of(tokens)


class _Stopping(_Editing):
    """Serves one chat whose client is told which stop sequence matched.

    The server's chat route never says, so it is given none. The gateway finds them in the stream, takes the usage from
    the running counts, and ends the generation by closing the connection.
    """

    def __init__(self, adapter: LlamaCpp, stops: list[str]) -> None:
        vars(self).update(vars(adapter))
        self._matcher = StopMatcher(stops)
        self._is_over = False

    def prepare(self, exchange: Exchange) -> None:
        exchange.body.pop("stop", None)
        exchange.body.update(stream=True, timings_per_token=True)
        super().prepare(exchange)

    def normalise(self, data: Json, exchange: Exchange) -> bool:
        if self._matcher.matched is not None:
            data["choices"] = []  # read on only for the counts, which come with a token's last chunk
        super().normalise(data, exchange)
        self._is_over = self._matcher.matched is not None and bool(data.get("usage"))
        return True

    def _edit(self, choice: Json) -> None:
        matcher, part = self._matcher, "message" if "message" in choice else "delta"
        said = choice[part] = choice.get(part) or {}
        text = matcher.feed(said.get("content") or "")
        if matcher.matched is not None:
            choice.update(finish_reason="stop", stop_reason=matcher.matched)
            said.pop("tool_calls", None)
        elif choice.get("finish_reason") or said.get("tool_calls"):
            text += matcher.flush()
        if text or said.get("content"):
            said["content"] = text

    def _take(self, exchange: Exchange, frames: list[bytes]) -> bool:
        take = super()._take
        return any(take(exchange, [frame]) or self._is_over for frame in frames)


def rephrase_chat(exchange: Exchange) -> None:
    """Say in another way what the server would ignore without a word, or refuse."""
    take_prefill_flags(exchange)
    body = exchange.body
    if body.get("tools"):
        _rephrase_tools(exchange)
    if body.get("response_format") == {"type": "json_object"}:
        body.setdefault("json_schema", {"type": "object"})
    last = body["messages"][-1]
    if last["role"] != "assistant":
        return
    if len(body["messages"]) > 1 and not any(value for name, value in last.items() if name != "role"):
        body["messages"] = body["messages"][:-1]  # it would open no turn for the assistant at all
    elif not (body.get("logprobs") and body.get("tools")):
        # It continues that message. A whole reply would repeat its start, and a stream does not.
        body["stream"] = True
    elif exchange.is_prefill and not body.get("stream"):  # it refuses to stream logprobs beside tools
        exchange.expect_echo()


def rephrase_infill(exchange: Exchange) -> None:
    body = exchange.body
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["n_predict"] = body.pop(name)
    if body.get("response_fields"):  # the client still gets only those that it named
        body["response_fields"] = [*body["response_fields"], *_RECORDED_FIELDS]


def count_body(exchange: Exchange) -> Json:
    """For /v1/messages/count_tokens. That route takes a chat's message as it is, if its content is a string."""
    rephrase_chat(exchange)
    body = exchange.body
    for message in body["messages"]:
        if type(message.get("content")) is list and any(part["type"] != "text" for part in message["content"]):
            raise unsupported("counting the tokens of anything but text")
    counted: Json = {name: body[name] for name in ("model", "chat_template_kwargs") if name in body}
    messages = with_original_ids(body["messages"], exchange.dropped)
    counted["messages"] = [message | {"content": text_of(message)} for message in messages]
    if body.get("tools"):
        functions = (typed_at(tool, dict, "function") or {} for tool in body["tools"])
        counted["tools"] = [function | {"input_schema": function.get("parameters") or {}} for function in functions]
    return counted


def _rephrase_tools(exchange: Exchange) -> None:
    body = exchange.body
    if name := typed_at(body, str, "tool_choice", "function", "name"):
        named = [tool for tool in body["tools"] if typed_at(tool, str, "function", "name") == name]
        if named:
            body["tools"], body["tool_choice"] = named, "required"
    if tools := with_readable_patterns(body["tools"]):
        body["tools"] = tools
        exchange.dropped.append("tools.pattern")


def with_readable_patterns(tools: list[Json]) -> list[Json] | None:
    """A copy in which each unreadable pattern has moved into its description, or None if there is none.

    The server turns each tool's schema into a grammar, and one `pattern` that it cannot read fails the whole request.
    """
    encoded = dumps(tools)
    if b'"pattern":"' not in encoded:
        return None
    copied: list[Json] = loads(encoded)
    functions = (tool.get("function") for tool in copied)
    pending: list[Any] = [function.get("parameters") for function in functions if isinstance(function, dict)]
    has_changed = False
    while pending:
        schema = pending.pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict):
            has_changed |= _move_pattern(schema)
            pending += (schema[name] for name in _SCHEMAS if name in schema)
            pending += (list(schema[name].values()) for name in _SCHEMAS_BY_NAME if type(schema.get(name)) is dict)
    return copied if has_changed else None


def _move_pattern(schema: Json) -> bool:
    pattern = schema.get("pattern")
    if not isinstance(pattern, str):
        return False
    if pattern.startswith("^") and pattern.endswith("$") and not _UNREADABLE_ESCAPE.search(pattern):
        return False
    # Padding it with `.*` would not do: in the grammar, `.` also matches the quote that ends the string.
    del schema["pattern"]
    schema["description"] = f"{schema.get('description') or ''} Must match the regular expression {pattern}".lstrip()
    return True


def capabilities_in(props: Any) -> Capabilities:
    return Capabilities(
        context_length=typed_at(props, int, "default_generation_settings", "n_ctx") or None,
        tools=typed_at(props, bool, "chat_template_caps", "supports_tools"),
        images=typed_at(props, bool, "modalities", "vision"),
        audio=typed_at(props, bool, "modalities", "audio"),
        prefill=True,
    )


class _Router:
    """A router describes only loaded models, so each is remembered for as long as its settings stay the same."""

    def __init__(self, http: Endpoint) -> None:
        self._http = http
        self._presets: dict[str, str | None] = {}
        self._ids: dict[str, str] = {}  # by id or alias
        self._known: dict[str, Capabilities] = {}

    def has(self, name: str) -> bool:
        return name in self._presets or name in self._ids

    def known(self, name: str) -> Capabilities | None:
        return self._known.get(self._ids.get(name, name))

    async def refresh(self) -> None:
        """Loads no model."""
        listed = typed_at(await self._http.lookup("/v1/models"), list, "data") or ()
        entries = {entry["id"]: entry for entry in listed if typed_at(entry, str, "id")}
        presets = {name: typed_at(entry, str, "status", "preset") for name, entry in entries.items()}
        unchanged = {name for name, _ in presets.items() & self._presets.items()}
        self._presets, self._known = presets, {name: self._known[name] for name in unchanged & self._known.keys()}
        self._ids = {
            str(alias): name for name, entry in entries.items() for alias in typed_at(entry, list, "aliases") or ()
        }
        for name, entry in entries.items():
            if name not in self._known and typed_at(entry, str, "status", "value") == "loaded":
                await self.learn(name, may_load=False)

    async def learn(self, name: str, may_load: bool, connect: float | None = None) -> None:
        """A model that cannot be described stays unknown, and a request for it will say why."""
        url = self._http.url("/props").update_query({"model": name} | ({} if may_load else {"autoload": "false"}))
        async with await self._http.request("GET", url, connect=connect) as response:
            if response.status == 200:
                props = loads_or_none(await read_body(response, _MAX_PROPS_BYTES))
                self._known[self._ids.get(name, name)] = capabilities_in(props)
