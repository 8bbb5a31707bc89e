"""TGI's chat route, with each version's departures from OpenAI's format."""

import json
import time
from typing import Any

from testbed.simulators.common import compact_json, tokenize
from testbed.simulators.tgi_rules import (
    Generation,
    Release,
    TgiError,
    check_grammar_shape,
    check_types,
    undeserializable,
)

CHAT_TYPES = {
    **dict.fromkeys(("temperature", "top_p", "frequency_penalty", "presence_penalty"), "f32?"),
    **dict.fromkeys(("max_tokens", "n", "top_logprobs"), "u32?"),
    "messages": "maps",
    "stream": "bool",
    "logprobs": "bool?",
    "logit_bias": "floats?",
    "stop": "strings?",
    "seed": "u64?",
    "tools": "maps?",
}


class Chat:
    """One request to /v1/chat/completions, and the shapes of its replies."""

    def __init__(self, body: Any, release: Release, model_id: str) -> None:
        self.release = release
        self.model_id = model_id
        self.body = self._deserialize(body)
        self.tool: tuple[str, dict[str, Any]] | None = None

    def _deserialize(self, body: Any) -> dict[str, Any]:
        check_types(body, CHAT_TYPES, required=("messages",))
        if self.release < (2, 2, 0):
            check_types(body, {"model": "string"}, required=("model",))
        introduced = {"response_format": (2, 1, 0), "stream_options": (2, 3, 0), "max_completion_tokens": (3, 0, 2)}
        body = {name: value for name, value in body.items() if self.release >= introduced.get(name, ())}
        check_types(body, {"model": "string?", "response_format": "map?", "stream_options": "map?"})
        check_types(body, {"max_completion_tokens": "u32?"})
        if "max_completion_tokens" in body:
            if "max_tokens" in body:
                raise undeserializable("duplicate field `max_tokens`")
            body["max_tokens"] = body.pop("max_completion_tokens")
        check_grammar_shape(body.get("response_format"), self.release)
        for message in body["messages"]:
            check_types(message, {"role": "string"}, required=("role",))
            content = message.get("content")
            if not (isinstance(content, str | None) or (isinstance(content, list) and self.release > (2, 0, 0))):
                raise undeserializable("messages: content: invalid type")
        for tool in body.get("tools") or ():
            check_types(tool, {"type": "string"}, required=("type", "function"))
            check_types(tool["function"], {"name": "string"}, required=("name", "parameters"))
        return {name: value for name, value in body.items() if value is not None}

    def prompt(self) -> str:
        turns = (f"<|{message['role']}|>\n{_text_of(message)}\n" for message in self.body["messages"])
        if self.body["messages"][-1]["role"] == "assistant" and self.release >= (3, 0, 0):
            return "".join(turns).rstrip()
        return "".join(turns) + "<|assistant|>\n"

    def parameters(self) -> dict[str, Any]:
        body = self.body
        parameters = {name: body.get(name) for name in ("temperature", "top_p", "frequency_penalty", "seed", "stop")}
        parameters |= {
            "do_sample": True,
            "max_new_tokens": body.get("max_tokens"),
            "top_n_tokens": body.get("top_logprobs"),
            "grammar": body.get("response_format"),
        }
        if body.get("temperature") == 0 and self.release >= (2, 0, 2):
            parameters |= {"do_sample": False, "temperature": None}
        if "presence_penalty" in body:
            parameters["repetition_penalty"] = body["presence_penalty"] + 2
        if body.get("model", "tgi") != "tgi" and self.release >= (2, 2, 0):
            parameters["adapter_id"] = body["model"]
        return parameters

    def choose_tool(self, preferred: str | None, arguments: dict[str, Any], declines: bool) -> None:
        offered = [tool["function"]["name"] for tool in self.body.get("tools", ())]
        choice = self.body.get("tool_choice", "none" if self.release <= (2, 0, 4) else "auto")
        if offered and "response_format" in self.body:
            raise TgiError("Tool error: Grammar and tools are mutually exclusive", "tool_error")
        if not offered or choice == "none" or (choice == "auto" and declines):
            return
        if choice == "auto" or (choice == "required" and self.release >= (2, 4, 1)):
            name = preferred or offered[0]
        else:  # any other string is taken for a tool's name
            name = choice.get("function", {}).get("name") if isinstance(choice, dict) else choice
        if name not in offered:
            raise TgiError(f"Tool error: Tool with name {name} not found", "tool_error")
        self.tool = name, arguments

    def tool_tokens(self) -> list[str]:
        name, arguments = self.tool
        if self.release >= (3, 2, 0):  # the router strips its wrapper
            return tokenize(json.dumps(arguments))
        named = {"_name": name} if self.release >= (2, 0, 1) else {}
        return tokenize(json.dumps({"function": named | arguments}))

    def reply(self, generation: Generation) -> dict[str, Any]:
        if self.tool:
            message = {"role": "assistant", "tool_calls": [self._whole_tool_call(generation)]}
        else:
            message = {"role": "assistant", "content": generation.text}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason(generation)}
        return self._envelope("chat.completion", [choice]) | {"usage": _usage(generation)}

    def chunks(self, generation: Generation) -> list[dict[str, Any]]:
        """The events that the newest token causes."""
        chunks = []
        if (delta := self._delta(generation)) is not None:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": self._finish_reason(generation)}
            chunks.append(self._chunk([choice]))
        if generation.finish_reason and self.body.get("stream_options", {}).get("include_usage"):
            if self.release >= (3, 2, 0):
                chunks.append(self._chunk([]))
            chunks[-1]["usage"] = _usage(generation)
        return chunks

    def error_events(self, error: TgiError) -> list[dict[str, Any]]:
        if self.release >= (2, 4, 1):
            return [{"error": {"message": error.message, "http_status_code": 422}}]
        return [] if self.release == (2, 4, 0) else [error.body()]

    def _delta(self, generation: Generation) -> dict[str, Any] | None:
        token = generation.tokens[-1]
        if self.tool and self.release < (3, 2, 0):  # special tokens are not filtered on this path
            function = {"name": None, "arguments": token["text"]}
            return {"role": "assistant", "tool_calls": {"index": 0, "id": "", "type": "function", "function": function}}
        if self.tool:
            if token["special"]:
                return None  # and with it goes the finish reason
            function = {"name": self.tool[0] if len(generation.tokens) == 1 else None, "arguments": token["text"]}
            call = {"index": 0, "id": "0", "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        if not token["special"] or self.release < (2, 0, 2):
            return {"role": "assistant", "content": token["text"]}
        return {} if self.release <= (2, 0, 3) else {"role": "assistant", "content": ""}

    def _whole_tool_call(self, generation: Generation) -> dict[str, Any]:
        if generation.text != "".join(self.tool_tokens()):
            raise TgiError("Tool error: Failed to parse generated text: EOF while parsing", "tool_error")
        name, arguments = self.tool
        if self.release <= (2, 0, 0):
            function = {"name": "tools", "parameters": arguments}
        else:
            function = {"name": name, "arguments": compact_json(arguments) if self.release >= (3, 2, 0) else arguments}
        call_id = 0 if self.release <= (2, 0, 3) else "0"
        return {"id": call_id, "type": "function", "function": {"description": None, **function}}

    def _finish_reason(self, generation: Generation) -> str | None:
        renamed = generation.finish_reason == "eos_token" and self.release >= (2, 3, 0)
        return "stop" if renamed else generation.finish_reason

    def _chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._envelope("chat.completion.chunk", choices) | ({"usage": None} if self.release >= (2, 3, 0) else {})

    def _envelope(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "object": "text_completion" if self.release <= (2, 0, 4) else kind,
            "id": "",
            "created": int(time.time()),
            "model": self.parameters().get("adapter_id", self.model_id),
            "system_fingerprint": ".".join(map(str, self.release)) + "-native",
            "choices": choices,
        }


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _usage(generation: Generation) -> dict[str, int]:
    prompt, completion = generation.prompt_tokens, len(generation.tokens)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
