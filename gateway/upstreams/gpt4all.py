"""The gateway's own gpt4all child, which completes text. Chat templates and stop sequences are applied here."""

from typing import Any, TypeVar

import msgspec

from gateway.config.schema import Capabilities, Model
from gateway.core.errors import Fault, UpstreamError, UserError, cut_short, unsupported
from gateway.core.jsonio import Json
from gateway.core.sse import parse_event
from gateway.prompts.templates import Template, compile_template, load_template
from gateway.prompts.turns import turns_of
from gateway.upstreams.base import CAN_PREFILL, ProbeResult
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_object, read_frames
from gateway.upstreams.openai import OpenAi
from gateway.upstreams.parameters import Parameters, prompts_of, take_prefill_flags
from gateway.upstreams.text import TextAnswer, report_usage

# By the name in a request: the child's name, and the range that the native code can take.
_SAMPLING: dict[str, tuple[str, float, float]] = {
    "temperature": ("temperature", 0.0, 100.0),
    "top_p": ("top_p", 0.0, 1.0),
    "min_p": ("min_p", 0.0, 1.0),
    "top_k": ("top_k", 0, 2**30),
    "repeat_penalty": ("repeat_penalty", 0.01, 100.0),
    "repetition_penalty": ("repeat_penalty", 0.01, 100.0),
    "repeat_last_n": ("repeat_last_n", 0, 2**30),
    "repeat_penalty_num": ("repeat_last_n", 0, 2**30),
}
_EMBEDDING_FIELDS = ("model", "input", "dimensions", "encoding_format")
_ADVICE = "set `template` for this model in the gateway's configuration"

T = TypeVar("T")


class _Info(msgspec.Struct):
    context_length: int
    tokenizer: Json  # in the form of a tokenizer_config.json


class _Choice(msgspec.Struct):
    text: str
    finish_reason: str | None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage


class Gpt4All(OpenAi):
    kinds = ("chat", "completion", "embedding")
    uses_templates = True
    prefix = "/v1"
    _info = _Info(0, {})  # until it is probed
    _own_template: Template | None = None

    def capabilities_of(self, model: Model) -> Capabilities:
        return CAN_PREFILL

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        return min(features, default=None)

    async def probe(self) -> ProbeResult:
        self._info = _read_as(_Info, await self.http.lookup("/info"))
        return ProbeResult(slots=1, capabilities=Capabilities(context_length=self._info.context_length))

    async def answer(self, exchange: Exchange) -> None:
        body = exchange.body
        if exchange.call.kind == "embedding":
            if not isinstance(body["input"][0], str):
                raise unsupported("token ids as the input")
            exchange.dropped += (name for name in body if name not in _EMBEDDING_FIELDS and body[name] is not None)
            await super().answer(exchange)
        elif exchange.call.kind == "completion":
            await self._generate(exchange, prompts_of(body), ())
        else:
            take_prefill_flags(exchange)
            template = self._template(exchange.model)
            prompt = template.render(turns_of(body["messages"], exchange.dropped))
            await self._generate(exchange, [prompt.removeprefix(template.bos)], template.stops)

    def error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
        error = super().error(status, body, retry_after)
        if status == 501:
            error.fault = Fault.UNSUPPORTED
        return error

    def _template(self, model: Model) -> Template:
        if model.template:
            return load_template(model.template)
        source = self._info.tokenizer.get("chat_template")
        if not source or type(source) is not str:
            raise UpstreamError(Fault.UNSUPPORTED, f"has no chat template: {_ADVICE}")
        try:
            self._own_template = self._own_template or compile_template(source, self._info.tokenizer)
        except UserError as error:
            raise UpstreamError(Fault.UNSUPPORTED, f"has a broken chat template: {_ADVICE}", str(error)) from None
        return self._own_template

    async def _generate(self, exchange: Exchange, prompts: list[str], template_stops: tuple[str, ...]) -> None:
        sampling = _sampling(Parameters(exchange))
        counts = []
        for index, prompt in enumerate(prompts):
            answer = TextAnswer(exchange, template_stops, index, prompt)
            usage = await self._complete(exchange, sampling | {"prompt": prompt}, answer)
            counts.append((usage.prompt_tokens, usage.completion_tokens))
        report_usage(exchange, *counts)

    async def _complete(self, exchange: Exchange, body: Json, answer: TextAnswer) -> _Usage:
        """Generate one answer, and return its usage. Leaving the reply unread ends the generation."""
        async with await self.http.post("/v1/completions", body, exchange) as response:
            await self.raise_for_status(response)
            async for frames in read_frames(response, exchange.max_bytes):
                for event in filter(None, map(parse_event, frames)):
                    chunk = _read_as(_Chunk, parse_object(event.data))
                    (choice,) = chunk.choices
                    answer.add(choice.text)
                    if answer.has_stopped or choice.finish_reason:
                        answer.finish(choice.finish_reason == "length")
                        return chunk.usage
                await exchange.flush()
        raise cut_short()


def _read_as(kind: type[T], sent: Any) -> T:
    try:
        return msgspec.convert(sent, kind)
    except msgspec.ValidationError:
        raise UpstreamError(Fault.BAD_REPLY, "is not the gateway's gpt4all server") from None


def _sampling(parameters: Parameters) -> Json:
    _, length = parameters.take_length()
    sampling: Json = {} if length is None else {"max_tokens": length}
    for name, (own_name, lowest, highest) in _SAMPLING.items():
        value = parameters.left.get(name)
        if own_name not in sampling and type(value) in (int, type(lowest)):
            sampling[own_name] = min(max(parameters.take(name), lowest), highest)
            if sampling[own_name] != value:
                parameters.note_changed(name)
    parameters.drop_rest()
    return sampling
