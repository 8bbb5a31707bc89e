"""Replaces what the guards match with `[redacted:DETECTOR]`, in what the log keeps of one request."""

import base64
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import re2

from gateway.audit.body import Body, Digest
from gateway.audit.credentials import LABELS, MAX_DEPTH, REDACTED
from gateway.core.jsonio import dumps, loads, loads_or_none
from gateway.core.pacing import in_thread_by_size
from gateway.guards.fields import Fragment
from gateway.guards.patterns import compiled
from gateway.guards.scanner import Hits, Match, Scanner
from gateway.guards.search import Search
from gateway.guards.texts import (
    BETWEEN_NAME_AND_VALUE,
    SMALLEST_CARD,
    attachment_in,
    base64_field,
    base64_texts,
    readings_of,
)

# A secret that only its name gave away is followed: it is masked wherever else the request or its answer has it.
_MAX_FOLLOWED = 200
_FOLLOWED_BYTES = range(6, 257)
# Except in a field's name or a label that looks like this, or the password `content` would leave nothing readable.
_FORMATS_WORD = re.compile(r"[A-Za-z_.]+")


class _Followed(NamedTuple):
    detectors: dict[bytes, str]  # by the secret
    expression: Any

    def may_be_in(self, encoded: bytes) -> bool:
        return any(map(self.expression.search, readings_of(encoded)[:2]))  # JSON escapes a quote or a backslash


class GuardMasker:
    """One request's `Masker`. `hits` are those that are masked."""

    def __init__(self, scanner: Scanner, hits: Hits) -> None:
        self._scanner = scanner
        self._hits = hits
        self.quick_bytes = scanner.quick_bytes
        self._seen: dict[bytes, str] = {}
        self._followed: _Followed | None = None

    async def mask_body(self, body: Body) -> Body:
        in_pieces, in_rest = await Search(self._scanner, body).through_record()
        caught = {digest for digest, hits in in_pieces.items() if not hits.isdisjoint(self._hits)}
        if not caught and in_rest.isdisjoint(self._hits) and not self._followed:
            return body
        return await in_thread_by_size(body.size, self.quick_bytes, self._masked_body, body, caught)

    def mask(self, value: Any) -> Any:
        is_followed = self._followed and self._followed.may_be_in(dumps(value))
        if not is_followed and self._scanner.scan(Fragment.of(value)).isdisjoint(self._hits):
            return value
        masked = self._masked(value)
        return self._masked(masked) if self._follow_seen() else masked

    def _masked_body(self, body: Body, caught: set[Digest]) -> Body:
        pieces = {digest: dumps(self._masked(loads(body.pieces[digest]))) for digest in body.pieces if digest in caught}
        rest = self._masked(loads(body.rest))
        self._follow_seen()
        if self._followed:
            rest = self._masked(rest)
            for digest, piece in (body.pieces | pieces).items():
                if self._followed.may_be_in(piece):
                    pieces[digest] = dumps(self._masked(loads(piece)))
        return body.rewritten(pieces, dumps(rest))

    def _follow_seen(self) -> bool:
        """Says whether there is any new secret to follow."""
        if len(self._seen) == (len(self._followed.detectors) if self._followed else 0):
            return False
        longest_first = sorted(self._seen, key=len, reverse=True)
        expression = compiled("|".join(re2.escape(secret.decode()) for secret in longest_first))
        self._followed = _Followed(self._seen.copy(), expression)
        return True

    def _masked(self, value: Any, name: str = "", depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            return REDACTED
        if name == "logprobs" and value and type(value) in (dict, list):
            return None  # they spell the text once more, in tokens
        if type(value) is dict:
            file = base64_field(value)
            return {
                self._text(key, follows=not _FORMATS_WORD.fullmatch(key)): (
                    self._file(item, str(value.get("media_type")))
                    if key == file
                    else self._masked(item, key, depth + 1)
                )
                for key, item in value.items()
            }
        if type(value) is list:
            return [self._masked(item, "", depth + 1) for item in value]
        if type(value) is int and abs(value) >= SMALLEST_CARD and (name, depth) != ("seed", 1):
            masked = self._text(str(value))
            return value if masked == str(value) else masked
        return self._string(value, name, depth) if type(value) is str else value

    def _string(self, text: str, name: str, depth: int) -> str:
        if url := attachment_in(text):
            return self._text(url[0]) + self._file(text[url.end() :], url[1])
        masked = self._text(text, name, follows=not (name in LABELS and _FORMATS_WORD.fullmatch(text)))
        if masked != text and name == "arguments" and loads_or_none(masked) is None and (parsed := loads_or_none(text)):
            # A card's number had no quotes, and no upstream would take the call back without them.
            return dumps(self._masked(parsed, "", depth + 1)).decode()
        return masked

    def _file(self, encoded: str, media_type: str) -> str:
        for text in base64_texts(encoded, media_type):
            if (masked := self._text(text)) != text:
                return masked if text is encoded else base64.b64encode(masked.encode()).decode()
        return encoded

    def _text(self, text: str, name: str = "", follows: bool = True) -> str:
        """`name` is that of the field which holds it."""
        context = (name[-100:] + BETWEEN_NAME_AND_VALUE).encode() if name else b""
        data = context + text.encode(errors="replace")
        matches = list(self._scanner.matches(data, self._hits))
        for start, end, detector in matches:
            self._see(data[start:end], detector)
        if follows:
            matches += self._followed_in(data)
        parts: list[bytes] = []
        done = len(context)
        for start, end, detector in sorted(matches):
            if start >= done or (not parts and end > done):
                parts += [data[done:start], f"[redacted:{detector}]".encode()]
            done = max(done, end)
        return b"".join([*parts, data[done:]]).decode(errors="replace") if parts else text

    def _see(self, secret: bytes, detector: str) -> None:
        is_text = secret.decode(errors="ignore").encode() == secret
        if len(secret) in _FOLLOWED_BYTES and is_text and len(self._seen) < _MAX_FOLLOWED:
            self._seen.setdefault(secret, detector)

    def _followed_in(self, data: bytes) -> Iterator[Match]:
        if self._followed:
            for found in self._followed.expression.finditer(data):
                yield Match(found.start(), found.end(), self._followed.detectors[found[0]])
