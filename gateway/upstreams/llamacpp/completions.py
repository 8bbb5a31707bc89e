"""The server's completions ignore `echo`, `suffix` and `logprobs: 0`, and give logprobs in the shape of a chat's."""

from gateway.core.jsonio import Json
from gateway.upstreams.logprobs import TextLogprobs
from gateway.upstreams.text import unsupported


def needs_mending(body: Json) -> bool:
    return bool(body.get("echo") or body.get("suffix")) or body.get("logprobs") is not None


class Mender:
    """Changes one request's body at once, and then each choice of its reply or chunks."""

    def __init__(self, body: Json) -> None:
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

    def mend(self, choice: Json) -> None:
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
