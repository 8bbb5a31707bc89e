"""The kinds of request whose reply is passed on in the upstream's own format, with no translation in between."""

from typing import Any

from gateway.core.jsonio import Json
from gateway.core.normalise import is_count
from gateway.core.operation import Operation


class Passthrough(Operation):
    """Its reply in the inner form has the client's `body`, what is `logged` of that, and the `usage`."""

    is_passthrough = True

    def wants_text(self, body: Json) -> bool:
        """Whether the reply is to be text rather than JSON."""
        return False

    def read_reply(self, answer: Any, model: str, sent: Json, asked: Json) -> Json:
        """The inner form of an upstream's answer. Raises one of `normalise.MALFORMED`, and may run on a thread."""
        raise NotImplementedError

    def normalise_reply(self, reply: Json, model: str, request_id: str, sent: Json, asked: Json) -> list[str]:
        return []

    def estimate_usage(self, body: Json, reply: Json | None = None) -> Json:
        return {"prompt_tokens": self.estimate_prompt_tokens(body), "estimated": True}

    def normalise_usage(self, usage: Any) -> Json | None:
        """Providers count these under the names of OpenAI's chat, under those of its newer routes, or only in all."""
        if type(usage) is not dict:
            return None
        prompt = _first_count(usage, "prompt_tokens", "input_tokens", "total_tokens")
        completion = _first_count(usage, "completion_tokens", "output_tokens")
        if not (prompt or completion or "cost" in usage):
            return None
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "prompt_tokens_details": {"cached_tokens": usage.get("cached_tokens")}
            | _first_details(usage, "prompt_tokens_details", "input_tokens_details", "input_token_details"),
            "completion_tokens_details": _first_details(usage, "completion_tokens_details", "output_tokens_details"),
            "cost": usage.get("cost"),
        }

    def logged_reply(self, reply: Json) -> Json:
        logged: Json = reply["logged"]
        return logged


def logged_answer(kind: str, *contents: str | list[Json], finish_reason: str | None = "stop") -> Json:
    """In the form of a chat's reply, which everything that reads the log knows."""
    messages = [{"role": "assistant", "content": content} for content in contents]
    choices = [{"index": at, "message": each, "finish_reason": finish_reason} for at, each in enumerate(messages)]
    return {"object": kind, "choices": choices}


def _first_details(usage: Json, *names: str) -> Json:
    return next((usage[name] for name in names if type(usage.get(name)) is dict), {})


def _first_count(usage: Json, *names: str) -> int:
    return next((usage[name] for name in names if is_count(usage.get(name))), 0)
