"""The ways to ask for a final assistant message to be continued."""

from typing import NamedTuple

from gateway.core.call import text_of
from gateway.core.jsonio import Json
from gateway.upstreams.providers.changes import without

_FLAGS = ("continue_final_message", "add_generation_prompt")


class Prefill(NamedTuple):
    """Without any field, the provider continues the message unasked."""

    flags: tuple[tuple[str, bool], ...] = ()  # of the request
    marks_message: bool = False  # with `prefix: true`
    echoes: bool = False  # its answer starts with the message
    may_be_ignored: bool = False  # by some of the servers behind it, which then answer from the start
    path: str = ""  # where it serves such requests, in place of /v1

    def ask(self, body: Json) -> None:
        """Ask in this way, and in no other that the client used."""
        remove_flags(body)
        body.update(self.flags)
        last = body["messages"][-1]
        if type(last.get("content")) is list and all(part["type"] == "text" for part in last["content"]):
            last = last | {"content": text_of(last)}
        body["messages"] = [*body["messages"][:-1], last | {"prefix": True} if self.marks_message else last]


UNASKED = Prefill()
BY_PREFIX_WITH_ECHO = Prefill(marks_message=True, echoes=True)


def remove_flags(body: Json) -> list[str]:
    """Take out the clients' ways of asking, and name those that were there."""
    names = [name for name in _FLAGS if body.pop(name, None) is not None]
    *earlier, last = body["messages"]
    if "prefix" in last:
        body["messages"] = [*earlier, without(last, "prefix")]
        names.append("messages.prefix")
    return names
