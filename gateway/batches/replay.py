"""A replay is a batch whose lines name logged requests. Each is read when it runs, and sent to another model."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from gateway.audit.events import Author
from gateway.audit.file_lines import Line, read_lines
from gateway.audit.ownership import Owner
from gateway.audit.reading.filters import Filters, matching
from gateway.audit.reading.requests import findings_of, request_content
from gateway.batches.files import FILE_SECONDS, File, add_lines, new_id
from gateway.batches.line import LineClient, Retry, require_bodies
from gateway.batches.store import Batch, Result, add_batch
from gateway.batches.upload import ENDPOINTS
from gateway.config.schema import Config, Guard, Key
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps, loads, loads_or_none
from gateway.db.connection import Connection
from gateway.guards.verdict import guards_for
from gateway.keys.keyring import Keyring
from gateway.keys.principal import Principal
from gateway.pipeline.request import Request
from gateway.pipeline.state import Gateway
from gateway.routing.policy import plan

REPLAY_KEY = "replay"
_ENDPOINTS = (*ENDPOINTS, "/v1/messages")
_ROWS_PER_READ = 500
_ORIGINALS = """
    SELECT *, (SELECT 1 FROM body WHERE body.request = seq) AS has_body FROM request WHERE {} ORDER BY seq DESC
"""

# Any other type of tool is taken for one that a provider runs. Anthropic's types end in a date.
_CLIENTS_TOOLS = (
    "function",
    "custom",
    "namespace",
    "local_shell",
    "apply_patch",
    "bash",
    "text_editor",
    "computer",
    "memory",
)
# These have a provider search or run something, or add to what its account holds.
_PROVIDERS_WORK = (
    "mcp_servers", "web_search_options", "plugins", "search_parameters", "enable_search", "data_sources", "connectors",
    "container", "conversation", "compound_custom",
)  # fmt: skip
_NOT_REPEATED = ("stream", "stream_options", "background", "models", "fallbacks", "route", "store")


class Skipped(Exception):
    """Its argument says why a request is not replayed."""


class Original(NamedTuple):
    row: Json  # of `request`
    findings: list[Json]


class Chosen(NamedTuple):
    rows: list[Json]  # oldest first
    skipped: Counter[str]  # by the reason


class Permit(NamedTuple):
    key: Key  # the replay's own, which can reach only what the original may, and has no limits and no team
    original_key: Key | None


def permit(original: Original, model: str, may_go_outside: bool, keyring: Keyring, config: Config) -> Permit:
    """Under the rules as they are now, and what the guards found then. Raises `Skipped`."""
    row = original.row
    try:
        key = keyring.resume(row["key_name"], Owner.of(row["key_name"], row["end_user"]).person, row["team"]).key
    except ApiError as error:
        if error.status == 503:
            raise
        raise Skipped("their key or team is gone") from None
    rules = keyring.rules_of(key) if key else []
    if row["team"]:  # the key may have moved to another since
        if not (team := next((team for team in config.teams if team.name == row["team"]), None)):
            raise Skipped("their key or team is gone")
        rules.append(team)
    try:
        require_bodies(key, keyring, config)
    except ApiError:
        raise Skipped("their key now has `bodies: false`") from None
    actions = _actions(original, guards_for(config.guards, row["key_name"], key.team if key else None))
    if "block" in actions:
        raise Skipped("blocked by a guard")
    is_private = not may_go_outside or "keep_private" in actions
    stages = plan(config, model, rules, is_low=True).stages
    allowed = [each.upstream for stage in stages for each in stage if each.model == model]
    if not (names := tuple(upstream.name for upstream in allowed if upstream.private or not is_private)):
        raise Skipped("their key or a guard keeps them from that model")
    return Permit(Key(name=REPLAY_KEY, allow=(model,), upstreams=names, private_only=is_private, bodies=True), key)


def choose(
    db: Connection, filters: Filters, limit: int, model: str, may_go_outside: bool, keyring: Keyring, config: Config
) -> Chosen:
    """The newest requests that can be replayed."""
    chosen: list[Json] = []
    skipped: Counter[str] = Counter()
    for original in _newest(db, filters):
        try:
            _require_replayable(original.row)
            permit(original, model, may_go_outside, keyring, config)
        except Skipped as reason:
            skipped[str(reason)] += 1
            continue
        chosen.append(original.row)
        if len(chosen) == limit:
            break
    return Chosen(chosen[::-1], skipped)


def create_replay(db: Connection, request_ids: list[str], model: str, may_go_outside: bool, author: Author) -> Batch:
    file = File.new(REPLAY_KEY, None, "replay", FILE_SECONDS)._replace(is_whole=True)
    lines = [Line(file.id, number, id, None, id, False, b"-") for number, id in enumerate(request_ids, 1)]
    models = dumps([model]).decode()
    batch = Batch(new_id("batch_"), REPLAY_KEY, None, None, None, models, may_go_outside, file.id, total=len(lines))
    with db.transaction("batches"):
        db.insert("batch_file", [file])
        add_lines(db, file.id, lines)
        return add_batch(db, batch, author)


def latest_error(db: Connection, batch: Batch) -> str | None:
    """That of the replay's latest request to have ended."""
    query = """
        SELECT error FROM request WHERE replay_of IS NOT NULL AND batch_id = :id AND outcome <> 'running'
        ORDER BY seq DESC LIMIT 1
    """
    error: str | None = db.value(query, id=batch.id)
    return error


def without_providers_work(sent: Json) -> Json:
    """The same object where it asks for none."""
    body = {name: value for name, value in sent.items() if name not in _PROVIDERS_WORK or not _is_asked(value)}
    tools = sent.get("tools")
    if type(tools) is list and len(kept := list(filter(_is_clients, tools))) < len(tools):
        body["tools"] = kept
        choice = body.get("tool_choice")
        if not kept or (type(choice) is dict and not _is_among(choice, kept)):
            body.pop("tool_choice", None)
        if not kept:
            body = {name: value for name, value in body.items() if name not in ("tools", "parallel_tool_calls")}
    return sent if body == sent else body


class ReplayClient(LineClient):
    """Its results hold no content, since the log has both sides."""

    _original: Original
    _permit: Permit

    @classmethod
    def read(cls, db: Connection, gateway: Gateway, batch: Batch, numbers: list[int]) -> list[LineClient]:
        lines = read_lines(db, batch.input_file, numbers)
        found = _originals(db, "id IN :ids", ids=[line.request_id for line in lines])
        by_id = {original.row["id"]: original for original in found}
        clients: list[LineClient] = []
        for line in lines:
            original = by_id.get(line.request_id) if line.data else None
            sent = original and loads_or_none(request_content(db, original.row["id"], "request_json") or b"")
            if original and type(sent) is dict:
                endpoint = original.row["endpoint"]
                client = cls(gateway, batch, line, endpoint, _body(sent, endpoint, loads(batch.models)[0]))
                client._original = original
            else:
                client = cls(gateway, batch, line, "", b"")
            clients.append(client)
        return clients

    async def run(self, error: Json | None) -> Result | Retry:
        gateway, batch = self._gateway, self._batch
        if self._body and not error:
            model = loads(batch.models)[0]
            try:
                self._permit = permit(self._original, model, batch.may_go_outside, gateway.keyring, gateway.config)
            except Skipped:
                return Result(self._result_line(is_ok=False))
            except ApiError:
                return Retry(0, self.setbacks)
        return await super().run(error)

    async def authenticate(self) -> Principal:
        return Principal(self._permit.key)

    def _prepare(self, request: Request) -> None:
        row = self._original.row
        request.recorder.note_replay(row["id"], self._permit.original_key, Owner.of(row["key_name"], row["end_user"]))
        request.recorder.note_end_user(row["end_user"])

    async def _with_reply(self, line: Line, request: Request) -> Line:
        return line._replace(end_user=None)

    async def _masked_input(self) -> None:
        return None


def _newest(db: Connection, filters: Filters) -> Iterator[Original]:
    before = None
    while seqs := matching(db, filters, _ROWS_PER_READ, before):
        yield from _originals(db, "seq IN :seqs", seqs=seqs)
        before = seqs[0]


def _originals(db: Connection, where: str, **values: Any) -> list[Original]:
    with db.snapshot(by_index=True):
        rows = db.objects(_ORIGINALS.format(where), **values)
        findings = findings_of(db, [row["seq"] for row in rows])
    return [Original(row, findings[row["id"]]) for row in rows]


def _actions(original: Original, guards: list[Guard]) -> set[str]:
    """What the guards did with it then, and would do now with what the log has masked, which they cannot find again."""
    row, findings = original
    actions = {finding["action"] for finding in findings}
    if not row["request_masked"]:
        return actions
    if not (findings or row["upstream"]):  # it may have been refused before they saw it
        return {guard.action for guard in guards}
    names, detectors = ({finding[column] for finding in findings} for column in ("guard", "detector"))
    return actions | {guard.action for guard in guards if guard.name in names or detectors.intersection(guard.detect)}


def _require_replayable(row: Json) -> None:
    if row["replay_of"]:
        raise Skipped("replays")
    if row["cached_from"]:
        raise Skipped("answered from the cache")
    if row["endpoint"].startswith("/mcp/"):
        raise Skipped("MCP calls")
    if row["endpoint"] not in _ENDPOINTS:
        raise Skipped("their route cannot be replayed")
    if row["outcome"] == "running":
        raise Skipped("still running")
    if not row["has_body"]:
        raise Skipped("without content")


def _body(sent: Json, endpoint: str, model: str) -> bytes:
    body = {name: value for name, value in without_providers_work(sent).items() if name not in _NOT_REPEATED}
    return dumps(body | {"model": model} | ({"store": False} if endpoint == "/v1/responses" else {}))


def _is_asked(value: object) -> bool:
    return value is not None and value is not False


def _is_clients(tool: object) -> bool:
    kind = tool.get("type") if type(tool) is dict else None
    return type(kind) is not str or kind.rstrip("0123456789").removesuffix("_") in _CLIENTS_TOOLS


def _is_among(choice: Json, tools: list[Any]) -> bool:
    """Whether a `tool_choice` can still be met."""
    if choice.get("type") == "tool":
        return any(type(tool) is dict and tool.get("name") == choice.get("name") for tool in tools)
    return choice.get("type") in ("auto", "any", "none") or _is_clients(choice)
