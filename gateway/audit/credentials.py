"""Takes third parties' credentials, such as an MCP server's token, out of what the log keeps.

They are known by their fields' names wherever those stand, since a malformed request is stored too.
"""

import re
from itertools import chain, islice
from typing import Any

from gateway.core.jsonio import Json, dumps, loads_or_none

REDACTED = "[redacted]"
MAX_DEPTH = 200  # far beyond that of a valid request. What lies deeper is not searched, and so is not kept
LABELS = frozenset(("role", "type", "object", "finish_reason"))  # readers of the log rely on their values

# In lower case, and without `_` and `-`.
_TABLES = frozenset(("headers", "extraheaders", "env", "envvars"))  # whose entries can have any name
_CREDENTIALS = _TABLES | frozenset((
    "authorization", "authorizationtoken", "authentication", "auth", "credentials",
    "token", "authtoken", "accesstoken", "bearertoken", "apitoken", "apikey", "xapikey", "password", "clientsecret",
    "connectionstring", "domainsecrets", "fallbackcredittoken", "awssecretaccesskey", "awssessiontoken",
    "azureadtoken", "vertexcredentials",
))  # fmt: skip
_NAMESAKES = (("token", int), ("env", str))  # a tokenizer's, and a label such as `production`
_DESCRIPTIONS = frozenset(("type", "name", "domain"))  # beside a credential
_ADDRESSES = frozenset(("url", "serverurl"))
# A login, a query's values, and a step of the path that is long enough to be a key.
_IN_ADDRESS = re.compile(r"(?<=://)[^/?#]+(?=@)|(?<==)[^&#]+|(?<=/)[\w=-]{32,}+(?![^/?#])")

# What is said to the model may use the same names, as a schema's properties do. It is the guards' business.
_CONTENT = frozenset((
    "system", "instructions", "prompt", "content", "output", "action", "documents", "query", "text",
    "suffix", "input_prefix", "input_suffix", "input_extra", "properties", "$defs", "definitions", "schema",
    "response_format", "chat_template_kwargs", "arguments",
))  # fmt: skip
# Of a message or a function, only those fields are searched that are named for credentials or tools.
_MARKS_OF_CONTENT = frozenset(("role", "call_id", "summary", "function", "input_schema"))
_BESIDE_CONTENT = _CREDENTIALS | _ADDRESSES | {"tools"}
_USUAL_IN_ITEM = _CONTENT | _MARKS_OF_CONTENT | {
    "type", "id", "name", "description", "status", "tool_calls", "tool_call_id", "reasoning_content", "cache_control",
}  # fmt: skip
_USUAL = _CONTENT | {
    "messages", "model", "stream", "stream_options", "max_tokens", "max_completion_tokens", "temperature", "top_p",
}  # fmt: skip
_SEARCHED = frozenset((dict, list))

_SHORTEST = 8  # anything shorter turns up in other text by chance
_MAX_FOLLOWED = 50


class Credentials:
    """Those of one request."""

    def __init__(self, sent: Any) -> None:
        self.fields: list[Json] = []  # that may hold any, as they came
        self._values: dict[str, None] = {}
        redacted = self._search(sent, 0)
        self.redacted = redacted if self._values else sent

    @classmethod
    def of(cls, sent: Any) -> "Credentials | None":
        if type(sent) is dict and _USUAL.issuperset(sent) and _are_usual(sent.get("messages", ())):
            return None
        credentials = cls(sent)
        return credentials if credentials._values else None

    def remove_from(self, value: Any) -> Any:
        """For a reply or an error, which may quote them."""
        words = (word for each in self._values for word in each.split()[-1:])  # without a scheme, such as Bearer
        followed = list(islice((word for word in words if len(word) >= _SHORTEST), _MAX_FOLLOWED))
        return _without(value, sorted(followed, key=len, reverse=True), 0)

    def _search(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            return self._take("")
        if type(value) is dict:
            is_content = depth > 0 and not _MARKS_OF_CONTENT.isdisjoint(value)
            if not value or (is_content and _USUAL_IN_ITEM.issuperset(value)):
                return value
            return {name: self._field(name, item, depth, is_content) for name, item in value.items()}
        if type(value) is list and not _SEARCHED.isdisjoint(map(type, value)):
            return [self._search(item, depth + 1) for item in value]
        if type(value) is str and value.startswith(("{", "[")):  # a client has encoded it twice
            parsed = loads_or_none(value)
            if (redacted := self._search(parsed, depth + 1)) != parsed:
                return dumps(redacted).decode()
        return value

    def _field(self, name: str, value: Any, depth: int, is_of_content: bool) -> Any:
        plain = name.lower().replace("_", "").replace("-", "")
        if name in _CONTENT or (is_of_content and plain not in _BESIDE_CONTENT):
            return value
        if plain in _CREDENTIALS and (plain, type(value)) not in _NAMESAKES:
            self.fields.append({name: value})
            is_table = plain in _TABLES and type(value) is dict
            return self._take_all(value, depth + 1, frozenset() if is_table else _DESCRIPTIONS)
        if type(value) is str and plain in _ADDRESSES:
            self.fields.append({name: value})
            return _IN_ADDRESS.sub(lambda found: self._take(found[0]), value)
        if (name == "input" and type(value) is str) or (name == "messages" and _are_usual(value)):
            return value
        return self._search(value, depth + 1)

    def _take_all(self, value: Any, depth: int, kept: frozenset[str]) -> Any:
        """The names of fields stay, and the values of those in `kept`."""
        if depth > MAX_DEPTH:
            return self._take("")
        if type(value) is dict:
            return {
                name: item if name in kept and type(item) is str else self._take_all(item, depth + 1, kept)
                for name, item in value.items()
            }
        if type(value) is list:
            return [self._take_all(item, depth + 1, kept) for item in value]
        return self._take(str(value)) if value and type(value) in (str, int) else value

    def _take(self, credential: str) -> str:
        self._values[credential] = None
        return REDACTED


def _are_usual(messages: Any) -> bool:
    """Without a step in Python for each, since a history can be long."""
    try:
        return _USUAL_IN_ITEM.issuperset(chain.from_iterable(messages))
    except TypeError:
        return False


def _without(value: Any, words: list[str], depth: int) -> Any:
    if depth > MAX_DEPTH:
        return REDACTED
    if type(value) is dict:
        return {name: item if name in LABELS else _without(item, words, depth + 1) for name, item in value.items()}
    if type(value) is list:
        return [_without(item, words, depth + 1) for item in value]
    for word in words if type(value) is str else ():
        value = value.replace(word, REDACTED)
    return value
