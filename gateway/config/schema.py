"""Every setting, with its default. A loaded `Config` is an immutable snapshot."""

import base64
import hashlib
import math
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from gateway.config.database import Database

Text = Annotated[str, Meta(min_length=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Days = Annotated[float, Meta(ge=0, le=100_000)]
Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Catalogue = Annotated[str, Meta(title="a provider, or false")]  # false is read as the empty name
TimeoutName = Literal["connect", "queue", "first_token", "idle", "total"]
Api = Literal["chat", "responses"]
Role = Literal["metrics", "viewer", "auditor", "team_admin", "operator", "admin"]
AlertKind = Literal[
    "upstream_down", "upstream_up", "spill", "budget", "guard", "log_unwritable", "node_lost", "key_expiring",
    "tool_changed", "database_recovered",
]  # fmt: skip
Where = tuple[str | int, ...]  # the path to a setting, such as ("upstreams", 0, "url")
Problems = Iterator[tuple[Where, str]]

BUILT_IN_TEMPLATES = ("llama2", "llama3", "mistral", "chatml", "plain")


class Section(Struct, frozen=True, kw_only=True):
    pass


class Limits(Section, frozen=True, dict=True):
    max_body_mb: Annotated[float, Meta(gt=0, le=900)] = 32
    max_queue: Count = 1000
    max_messages: Positive = 20_000
    max_tools: Positive = 2000
    max_buffered_mb: Annotated[float, Meta(gt=0, le=1e6)] = 256
    max_file_mb: Annotated[float, Meta(gt=0, le=1e6)] = 200
    max_stored_mb: Annotated[float, Meta(ge=0, le=1e9)] = 1000  # of one key's or person's files
    max_total_stored_mb: Annotated[float, Meta(ge=0, le=1e9)] = 10_000  # of everyone's
    max_connections: Positive | None = None  # by default, from the process's limit on open files

    @cached_property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)

    @property
    def max_buffered_bytes(self) -> int:
        return max(int(self.max_buffered_mb * 2**20), 2 * self.max_body_bytes)


class Timeouts(Section, frozen=True):
    connect: Seconds = 5
    queue: Amount = 60
    first_token: Seconds = 300
    idle: Seconds = 120
    total: Seconds = 1800
    keepalive: Seconds = 15
    shutdown: Amount = 30


class Routing(Section, frozen=True):
    retries: Count = 1
    cooldown: Amount = 10
    resume: Literal["never", "same_model", "any"] = "same_model"
    fallbacks: dict[str, tuple[Text, ...]] = {}
    splits: dict[str, dict[str, Amount]] = {}  # for each model, the percentage of its conversations that each side gets


class Audit(Section, frozen=True):
    database: Database = Path("gateway.db")
    bodies: bool = True
    sync: Literal["normal", "full"] = "normal"
    on_failure: Literal["refuse", "serve"] = "refuse"
    search_index: bool = True
    keep_days: Days | None = None
    keep_bodies_days: Days | None = None
    seal_key: Text | None = None

    @property
    def content_days(self) -> float:
        """For how long retention keeps content: the shorter period, or for ever."""
        return min((days for days in (self.keep_days, self.keep_bodies_days) if days is not None), default=math.inf)


class Budget(Section, frozen=True):
    day: Amount | None = None
    week: Amount | None = None
    month: Amount | None = None


class Quota(Section, frozen=True, kw_only=True):
    max_concurrency: Positive | None = None
    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    budget: Budget | None = None


class Caching(Section, frozen=True):
    seconds: Annotated[float, Meta(ge=0, le=1e9)]


class Rules(Quota, frozen=True, kw_only=True):
    """What a key and a team can both have. A request must satisfy its key's and its team's."""

    name: Text
    enabled: bool = True
    expires: Text | None = None  # a date, through which it is valid in UTC, or a time
    allow: tuple[Text, ...] | None = None
    deny: tuple[Text, ...] = ()
    upstreams: tuple[Text, ...] | None = None
    private_only: bool = False
    mcp: tuple[Text, ...] | None = None  # SERVER/TOOL patterns. Without any there is none, or for a key its team's
    priority: Literal["high", "normal", "low"] | None = None
    per_user: Quota | None = None
    user_header: Text | None = None
    bodies: bool | None = None
    cache: Caching | None = None


class Team(Rules, frozen=True, kw_only=True):
    pass


class Key(Rules, frozen=True, kw_only=True):
    key: tuple[Text, ...] = ()
    key_sha256: tuple[Text, ...] = ()
    team: Text | None = None
    roles: tuple[Role, ...] = ()

    @property
    def digests(self) -> list[str]:
        return [*map(key_digest, self.key), *(digest.lower() for digest in self.key_sha256)]


class Rates(Section, frozen=True, omit_defaults=True):
    """For a million tokens. gateway/prices/cost.py has what stands in for one that is left out."""

    input: Amount | None = None
    output: Amount | None = None
    cached_input: Amount | None = None
    cache_write: Amount | None = None
    cache_write_1h: Amount | None = None
    cache_write_12h: Amount | None = None
    audio_input: Amount | None = None
    audio_output: Amount | None = None
    cached_audio: Amount | None = None
    image_input: Amount | None = None
    image_output: Amount | None = None
    cached_image: Amount | None = None
    reasoning: Amount | None = None
    # For what is not charged by the token.
    per_request: Amount | None = None
    per_web_search: Amount | None = None
    per_file_search: Amount | None = None
    per_minute: Amount | None = None
    per_million_characters: Amount | None = None
    per_image: Amount | None = None
    per_search: Amount | None = None


class Price(Rates, frozen=True):
    above: dict[Count, Rates] = {}  # for the whole request, once its prompt has more tokens than this
    factors: dict[str, Amount] = {}  # for tokens, by the tier or region that a reply names

    @property
    def is_free(self) -> bool:
        return not any(
            getattr(rates, name) for rates in (self, *self.above.values()) for name in Rates.__struct_fields__
        )


class Capabilities(Section, frozen=True):
    """What an upstream can do. None means unknown, and is given the benefit of the doubt."""

    context_length: Positive | None = None
    tools: bool | None = None
    images: bool | None = None
    audio: bool | None = None
    prefill: bool | None = None  # it can continue a final assistant message


class Model(Section, frozen=True):
    """What every model has. gateway/local/settings.py adds the settings of those that the gateway starts."""

    name: str = ""  # the upstream's name for it; loading fills in the client's name where none is given
    api: Api | None = None  # by default, its upstream's
    template: Text | None = None  # one of BUILT_IN_TEMPLATES, or an absolute path once loaded
    defaults: dict[str, Any] = {}
    overrides: dict[str, Any] = {}
    initial_messages: tuple[dict[str, Any], ...] = ()
    price: Price | None = None
    capabilities: Capabilities = Capabilities()


class Launch(Section, frozen=True):
    command: tuple[Text, ...] = ()  # the program and its first arguments; each type has a default
    directory: Path = Path()  # where it runs; loading anchors this at the file's folder
    env: dict[str, str] = {}
    max_loaded: Positive = 1
    ttl: Amount = 600  # 0 keeps an idle model loaded
    load_timeout: Seconds = 900


class Upstream(Section, frozen=True):
    name: Text
    type: Text
    enabled: bool = True  # false takes no new request
    url: Text | None = None
    launch: Launch | None = None
    api_key: str | None = None
    credentials: Literal["aws", "google", "azure"] | None = None  # the machine's own, in place of `api_key`
    headers: dict[str, str] = {}
    api: Api | None = None  # by default chat, until a refusal asks for Responses
    shared_state: bool = False  # whether requests may name anything that is stored in the provider's account
    allow: tuple[Text, ...] | None = None
    deny: tuple[Text, ...] = ()
    pool: Text | None = None
    weight: Seconds = 1
    max_concurrency: Positive | None = None
    private: bool | None = None
    timeouts: dict[TimeoutName, Amount] = {}
    drop_params: tuple[Text, ...] = ()
    capabilities: Capabilities = Capabilities()
    prices: dict[str, Price] = {}  # by pattern, for models without a `price`; the most literal that matches
    catalogue: Catalogue | None = None  # whose list prices apply; by default, that of the provider at `url`
    models: dict[str, Model] = {}


class McpServer(Section, frozen=True):
    name: Text
    url: Text | None = None
    headers: dict[str, str] = {}
    private: bool = False
    allow: tuple[Text, ...] | None = None
    deny: tuple[Text, ...] = ()
    timeouts: dict[Literal["connect", "first_token", "total"], Seconds] = {}


class Responses(Section, frozen=True):
    store: bool = True  # whether clients can refer to earlier responses


class Guard(Section, frozen=True):
    name: Text
    action: Literal["record", "keep_private", "block"]
    detect: tuple[Literal["secrets", "email", "card", "iban"], ...] = ()
    pattern: tuple[Text, ...] = ()
    mask: bool | None = None  # by default, only what `secrets` and `card` match
    # With neither of these, it applies to everyone.
    keys: tuple[Text, ...] | None = None
    teams: tuple[Text, ...] | None = None


class Receiver(Section, frozen=True):
    url: Text
    format: Literal["json", "slack"] = "json"
    secret: Text | None = None
    events: tuple[AlertKind, ...] = get_args(AlertKind)


class Group(Section, frozen=True):
    team: Text | None = None
    roles: tuple[Literal["viewer", "auditor", "team_admin", "operator", "admin"], ...] = ()


class Sso(Section, frozen=True):
    issuer: Text
    client_id: Text
    public_url: Text
    groups: dict[str, Group]  # in order, since the first team wins
    client_secret: Text | None = None
    scopes: tuple[Text, ...] = ("openid", "email", "profile")
    user_claim: Text = "sub"
    groups_claim: Text = "groups"
    api_audience: Text | None = None
    accept_id_tokens: bool = False
    key_days: Annotated[float, Meta(gt=0, le=100_000)] = 30

    @property
    def redirect_uri(self) -> str:
        return f"{self.public_url.rstrip('/')}/ui/sso/callback"


class Config(Section, frozen=True):
    upstreams: tuple[Upstream, ...] = ()
    listen: Text = "127.0.0.1:4000"
    reuse_port: bool = False
    node: Text | None = None
    allow_anonymous: bool = False
    cors_origins: tuple[Text, ...] = ()
    trusted_proxies: tuple[Text, ...] = ()
    log_format: Literal["text", "json"] = "text"
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    routing: Routing = Routing()
    audit: Audit = Audit()
    responses: Responses = Responses()
    keys: tuple[Key, ...] | None = None
    managed_keys: bool = False
    teams: tuple[Team, ...] = ()
    guards: tuple[Guard, ...] = ()
    mcp_servers: tuple[McpServer, ...] = ()
    alerts: tuple[Receiver, ...] = ()
    sso: Sso | None = None

    @property
    def stores_keys(self) -> bool:
        """In the log's database: managed keys, or people's own."""
        return self.managed_keys or self.sso is not None

    @property
    def requires_key(self) -> bool:
        """Said outright, so that having no key at the moment can never mean that anyone may ask."""
        return self.keys is not None or self.stores_keys

    @property
    def address(self) -> tuple[str, int]:
        """The host and port of `listen`. A bare port means loopback, and an empty host every interface."""
        host, colon, port = self.listen.rpartition(":")
        if not (port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host:
            raise ValueError("must be HOST:PORT, such as 127.0.0.1:4000")
        return (host.strip("[]") or "0.0.0.0") if colon else "127.0.0.1", int(port)


def key_digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def webhook_key(secret: str) -> bytes:
    """From a secret of Standard Webhooks. Raises `ValueError` for anything else."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    if not encoded:
        raise ValueError(secret)
    return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)


@lru_cache(maxsize=16384)
def expiry_of(text: str) -> float:
    """When a key or a team ends, in seconds since the epoch.

    A date lasts through that UTC day, and a time is UTC unless it says. Raises `ValueError` for anything else.
    """
    moment = datetime.fromisoformat(text)
    seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    is_date = len(text) <= len(date.max.isoformat())
    return seconds + timedelta(days=1).total_seconds() if is_date else seconds
