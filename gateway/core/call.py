"""A client's request in the inner form: OpenAI's format, with unknown fields kept."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gateway.core.jsonio import Json, dumps, verbatim

Kind = Literal["chat", "completion", "embedding"]

_FEATURE_OF_PART = {"image_url": "images", "input_audio": "audio", "file": "files"}


@dataclass(slots=True)
class Call:
    kind: Kind
    body: Json
    # Parameters of the client's dialect that the inner form cannot carry.
    dropped: list[str] = field(default_factory=list)
    # Whether the client is told which stop sequence matched. Adapters put it in the finishing choice's `stop_reason`.
    reports_stop: bool = False
    # Whether a dialect built the messages, so that the client has no say in how they are laid out.
    is_translated: bool = False
    # The messages as JSON, where the record has encoded them already.
    encoded_messages: list[bytes] | None = None

    def encode(self, body: Json) -> bytes:
        """A body derived from this call, as JSON. A long conversation is not encoded a second time."""
        encoded = self.encoded_messages
        if encoded and len(encoded) > 1 and body.get("messages") is self.body.get("messages"):
            body = body | {"messages": list(map(verbatim, encoded))}
        return dumps(body)

    @property
    def model(self) -> str:
        name: str = self.body["model"]
        return name

    @property
    def stream(self) -> bool:
        return self.body.get("stream") is True and self.kind != "embedding"

    @property
    def wants_usage_chunk(self) -> bool:
        return bool((self.body.get("stream_options") or {}).get("include_usage"))


def conversation_of(kind: Kind, body: Json) -> list[Any]:
    """What the model is given: chat messages, or bare strings for prompts and embedding inputs."""
    if kind == "chat":
        messages: list[Any] = body["messages"]
        return messages
    given = body["prompt" if kind == "completion" else "input"]
    return [given] if isinstance(given, str) else [item for item in given if isinstance(item, str)]


def text_of(message: Json | str) -> str:
    """A message's text, without its images and other parts."""
    content = message if isinstance(message, str) else message.get("content")
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if isinstance(part.get("text"), str))
    return content if isinstance(content, str) else ""


def stops_of(body: Json) -> list[str]:
    stop = body.get("stop") or []
    return [sequence for sequence in ([stop] if isinstance(stop, str) else stop) if sequence]


def features_of(body: Json) -> set[str]:
    """What a request asks for that changes its answer's meaning, so that no upstream may ignore it."""
    features = set()
    if (body.get("tools") or body.get("functions")) and body.get("tool_choice") != "none":
        features.add("tools")
    if body.get("response_format") and body["response_format"].get("type") != "text":
        features.add("response_format")
    if (body.get("n") or 1) > 1:
        features.add("n")
    if "audio" in (body.get("modalities") or ()):
        features.add("audio")
    for message in body.get("messages") or ():
        if type(message.get("content")) is list:
            kinds = {part.get("type") for part in message["content"]}
            features.update(feature for kind, feature in _FEATURE_OF_PART.items() if kind in kinds)
    return features
