"""Takes out of an answer what the client has already: the echo of a prefill, or a stream that starts again."""

from collections.abc import Iterator

from gateway.core.choices import ChoiceForm
from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json

# Servers give reasoning under either name, or the same under both.
_SAME_AS = {"reasoning": "reasoning_content"}
_MIN_ECHO_LENGTH = 5

Part = str | int  # a text field, or the arguments of the tool call with this index


class Repetition:
    """Expects an answer to begin with exactly what was said before, and lets only what follows through."""

    def __init__(self, form: ChoiceForm, said: Json, may_stop_early: bool = False) -> None:
        """`said` is like a delta. `may_stop_early` allows for a stop sequence that begins inside it."""
        self._form = form
        self._may_stop_early = may_stop_early
        self._names = dict(enumerate(call.get("function", {}).get("name", "") for call in said.get("tool_calls", ())))
        self._expected: dict[Part, str] = {part: holder[field] for part, holder, field in self._texts(said)}
        self._matched = dict.fromkeys(self._expected, 0)
        self._calls_to_come = set(self._names)

    def cut(self, choice: Json) -> None:
        """Remove the repeated part of a streamed choice, in place. Raises where it differs from what was said."""
        said = self._form.delta_of(choice)
        has_news = False
        rests: dict[Part, str] = {}
        for part, holder, field in self._texts(said):
            if part not in rests:
                rests[part] = self._skip(part, holder[field])
            holder[field] = rests[part]
            has_news |= bool(rests[part])
        if new_calls := list(filter(self._is_news, said.pop("tool_calls", None) or ())):
            said["tool_calls"], has_news = new_calls, True
        if not has_news and choice.get("logprobs"):
            choice["logprobs"] = None
        is_complete = not self._calls_to_come and all(
            self._matched[part] == len(text) for part, text in self._expected.items()
        )
        ends_early = choice.get("finish_reason") and not (self._may_stop_early and choice["finish_reason"] == "stop")
        if not is_complete and (has_news or ends_early):
            raise _differs()

    def _texts(self, said: Json) -> Iterator[tuple[Part, Json, str]]:
        """Each part that has text, with the object and the field that hold it."""
        for field in (*self._form.text_fields, "refusal"):
            if said.get(field) and type(said[field]) is str:
                yield _SAME_AS.get(field, field), said, field
        for position, call in enumerate(said.get("tool_calls") or ()):
            if call.get("function", {}).get("arguments"):
                yield call.get("index", position), call["function"], "arguments"

    def _skip(self, part: Part, text: str) -> str:
        start = self._matched.get(part, 0)
        expected = self._expected.get(part, "")[start : start + len(text)]
        if not text.startswith(expected):
            raise _differs()
        if expected:
            self._matched[part] += len(expected)
        return text[len(expected) :]

    def _is_news(self, call: Json) -> bool:
        """A call that the client has already keeps its id and name, so only new arguments are news."""
        index, function = call.get("index"), call.get("function", {})
        if index not in self._names:
            return True
        if function.pop("name", self._names[index]) != self._names[index]:
            raise _differs()
        self._calls_to_come.discard(index)
        for name in call.keys() - {"index", "function"}:  # a client would join each, such as a signature, to its first
            del call[name]
        return bool(function.get("arguments"))


class PossibleEcho(Repetition):
    """For an upstream that may or may not repeat a prefill. Text is held back for as long as it could be the echo."""

    def __init__(self, form: ChoiceForm, text: str) -> None:
        super().__init__(form, {})
        self._echo: str | None = text
        self._held = ""

    def cut(self, choice: Json) -> None:
        said, field = self._form.delta_of(choice), self._form.text_fields[0]
        if self._echo is None:
            return
        text = self._held + (said.get(field) or "")
        is_undecided = len(text) < len(self._echo) and self._echo.startswith(text)
        if is_undecided and not (choice.get("finish_reason") or said.get("tool_calls")):
            self._held, rest = text, ""
        elif text.startswith(self._echo) and could_recur(self._echo):
            raise UpstreamError(Fault.DIVERGED, "began with text that may or may not be a repeat")
        else:
            rest, self._echo = text.removeprefix(self._echo), None
        if text:
            said[field] = rest


def could_recur(text: str) -> bool:
    """Whether an answer could go on with this very text by chance: it is very short, or made of repeats."""
    return len(text.strip()) < _MIN_ECHO_LENGTH or text in (text + text)[1:-1]


def _differs() -> UpstreamError:
    return UpstreamError(Fault.DIVERGED, "did not repeat the start of the answer")
