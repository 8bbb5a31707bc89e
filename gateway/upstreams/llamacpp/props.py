"""What a llama-server says of itself, and a router of its models."""

from typing import Any

from gateway.config.schema import Capabilities
from gateway.core.jsonio import loads_or_none
from gateway.upstreams.http import Endpoint, read_body

_MAX_PROPS_BYTES = 4 * 2**20


def field(value: Any, kind: type, *path: str) -> Any:
    """What is at `path`, if it is of this kind."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if type(value) is kind else None


def capabilities_in(props: Any) -> Capabilities:
    return Capabilities(
        context_length=field(props, int, "default_generation_settings", "n_ctx") or None,
        tools=field(props, bool, "chat_template_caps", "supports_tools"),
        images=field(props, bool, "modalities", "vision"),
        audio=field(props, bool, "modalities", "audio"),
        prefill=True,
    )


class RoutedModels:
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
        listed = field(await self._http.lookup("/v1/models"), list, "data") or ()
        entries = {entry["id"]: entry for entry in listed if field(entry, str, "id")}
        presets = {name: field(entry, str, "status", "preset") for name, entry in entries.items()}
        unchanged = {name for name, _ in presets.items() & self._presets.items()}
        self._presets, self._known = presets, {name: self._known[name] for name in unchanged & self._known.keys()}
        self._ids = {
            str(alias): name for name, entry in entries.items() for alias in field(entry, list, "aliases") or ()
        }
        for name, entry in entries.items():
            if name not in self._known and field(entry, str, "status", "value") == "loaded":
                await self.learn(name, may_load=False)

    async def learn(self, name: str, may_load: bool, connect: float | None = None) -> None:
        """A model that cannot be described stays unknown, and a request for it will say why."""
        url = self._http.url("/props").update_query({"model": name} | ({} if may_load else {"autoload": "false"}))
        async with await self._http.request("GET", url, connect=connect) as response:
            if response.status == 200:
                props = loads_or_none(await read_body(response, _MAX_PROPS_BYTES))
                self._known[self._ids.get(name, name)] = capabilities_in(props)
