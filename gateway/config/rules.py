"""The checks that span several settings."""

import functools
import ipaddress
import math
import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple
from urllib.parse import urlsplit

from gateway.config.addresses import is_http_url, is_loopback, is_secure_url
from gateway.config.database import MIN_SEAL_KEY_LENGTH, SHORT_SEAL_KEY
from gateway.config.reader import suggest
from gateway.config.schema import (
    BUILT_IN_TEMPLATES,
    Config,
    Group,
    Guard,
    Key,
    McpServer,
    Model,
    Problems,
    Receiver,
    Rules,
    Sso,
    Upstream,
    Where,
    expiry_of,
    webhook_key,
)
from gateway.core.errors import ApiError
from gateway.core.patterns import first_match
from gateway.core.validate import check_settings

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SERVER_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_NOT_HTTP = "must be an http:// or https:// address"
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "cookie", "proxy-authorization")
# What shows that a whole list was typed, or pasted, as one name.
_LIST_SYNTAX = re.compile(r"""[\s,;|"'\u2018\u2019\u201c\u201d\u3001\uff0c]+|^[\[-]""")
_LOOKS_LIKE_A_LIST = "is read as one name, though it looks like a list. Write a list as [first, second]"
# The gateway sets these itself, from what the client asked for.
_RESERVED_PARAMETERS = ("model", "models", "messages", "prompt", "input", "stream")


class Checks(NamedTuple):
    """Those that only other folders can make."""

    upstream: Callable[[Upstream], Problems]  # of its type, and of what that type needs
    template: Callable[[str], str | None]  # takes a file's path
    pattern: Callable[[str], str | None]


def problems_of(config: Config, checks: Checks) -> Problems:
    if not (config.upstreams or config.mcp_servers):
        yield (), "'upstreams' is missing"
    yield from problems_of_exposure(config)
    if config.audit.seal_key and len(config.audit.seal_key) < MIN_SEAL_KEY_LENGTH:
        yield ("audit", "seal_key"), SHORT_SEAL_KEY
    yield from _within(("upstreams",), _names([upstream.name for upstream in config.upstreams]))
    yield from _within(("keys",), _names([key.name for key in config.keys or ()]))
    yield from _within(("teams",), _names([team.name for team in config.teams]))
    for position, upstream in enumerate(config.upstreams):
        yield from _within(("upstreams", position), _upstream(upstream))
        yield from _within(("upstreams", position), _lists(upstream, ("allow", "deny", "drop_params"), config))
        yield from _within(("upstreams", position), checks.upstream(upstream))
    for model, fallbacks in config.routing.fallbacks.items():
        yield from _within(("routing", "fallbacks", model), _names_in_list(fallbacks, config))
    for model, shares in config.routing.splits.items():
        yield from _within(("routing", "splits", model), _split(model, shares, config))
    yield from _template_files(config, checks)
    for position, team in enumerate(config.teams):
        yield from _within(("teams", position), _rules(team, config))
    yield from _within(("guards",), _names([guard.name for guard in config.guards]))
    for position, guard in enumerate(config.guards):
        yield from _within(("guards", position), _guard(guard, config, checks))
    # Patterns ignore case, and so could not tell two such names apart.
    yield from _within(("mcp_servers",), _names([server.name.lower() for server in config.mcp_servers]))
    for position, server in enumerate(config.mcp_servers):
        yield from _within(("mcp_servers", position), _mcp_server(server, config))
    for position, receiver in enumerate(config.alerts):
        yield from _within(("alerts", position), _receiver(receiver, config.alerts[:position]))
    if config.sso:
        yield from _within(("sso",), _sso(config.sso, config))
    owners: dict[str, str] = {}
    for position, key in enumerate(config.keys or ()):
        yield from _within(("keys", position), _secrets(key))
        yield from _within(("keys", position), problems_of_rules(key, config))
        for digest in key.digests:
            if owners.setdefault(digest, key.name) != key.name:
                yield ("keys", position), f"has the same secret as '{owners[digest]}'"


def problems_of_rules(key: Key, config: Config) -> Problems:
    """For a key in the file and a managed one alike."""
    yield from _rules(key, config)
    yield from _team_and_roles(key, config)


def _team_and_roles(key: Key | Group, config: Config) -> Problems:
    teams = [team.name for team in config.teams]
    if key.team is not None and key.team not in teams:
        advice = suggest(key.team, teams) if teams else "; the file has no `teams`"
        yield ("team",), f"is not the name of a team{advice}"
    if "team_admin" in key.roles and key.team is None:
        yield ("roles",), "`team_admin` needs a `team`"


def _sso(sso: Sso, config: Config) -> Problems:
    if not find_spec("joserfc"):
        yield (), "needs the `sso` extra: pip install 'llm-audit-gateway[sso]'"
    for name, url in (("issuer", sso.issuer), ("public_url", sso.public_url)):
        if not is_secure_url(url):
            yield (name,), "must be an https:// address, or an http:// one on loopback"
        elif name == "public_url" and url.rstrip("/").count("/") > 2:
            yield (name,), "must have no path, as in https://gateway.example.com"
    if "/.well-known/" in sso.issuer:
        yield ("issuer",), "must end before /.well-known/"
    if "openid" not in " ".join(sso.scopes).split():
        yield ("scopes",), "must include openid"
    if sso.api_audience == sso.client_id and not sso.accept_id_tokens:
        yield ("api_audience",), "must differ from `client_id`, unless `accept_id_tokens` lets ID tokens be API keys"
    if not sso.groups:
        yield ("groups",), "must name a group, or everyone is refused"
    for name, group in sso.groups.items():
        yield from _within(("groups", name), _team_and_roles(group, config))


def _within(outer: Where, problems: Problems) -> Problems:
    return (((*outer, *where), problem) for where, problem in problems)


def _names(names: list[str]) -> Problems:
    seen = set()
    for position, name in enumerate(names):
        if name in seen:
            yield (position, "name"), "is used twice"
        elif _CONTROL.search(name):
            yield (position, "name"), "must not hold control characters"
        seen.add(name)


def problems_of_exposure(config: Config) -> Problems:
    is_open = not config.requires_key and not config.allow_anonymous
    advice = "without keys lets anyone use the gateway: add `keys`, or set `allow_anonymous: true`"
    try:
        if not is_loopback(config.address[0]) and is_open:
            yield ("listen",), f"an address beyond loopback {advice}"
    except ValueError as error:
        yield ("listen",), str(error)
    if config.trusted_proxies and is_open:
        yield ("trusted_proxies",), f"a proxy in front {advice}"
    for position, network in enumerate(config.trusted_proxies):
        try:
            ipaddress.ip_network(network, strict=False)
        except ValueError:
            yield ("trusted_proxies", position), "must be an IP address or a network, such as 10.0.0.0/8"
    for position, origin in enumerate(config.cors_origins):
        if not re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+/?", origin):
            yield ("cors_origins", position), "must be an origin, such as https://chat.example.com, or '*'"


def _secrets(key: Key) -> Problems:
    if not key.key and not key.key_sha256:
        yield (), "needs `key` or `key_sha256`"
    for position, secret in enumerate(key.key):
        if secret != secret.strip() or not secret.isprintable():
            yield ("key", position), "has a space at one end, or a control character, so no client could send it"
    for position, digest in enumerate(key.key_sha256):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", digest):
            yield ("key_sha256", position), "must be 64 hexadecimal digits, as `gateway key new` prints"


def names_in(typed: str) -> list[str]:
    """What someone meant who typed a list as one name."""
    return list(filter(None, _LIST_SYNTAX.split(typed.removesuffix("]") if typed.startswith("[") else typed)))


def _lists(section: Rules | Upstream | McpServer, settings: tuple[str, ...], config: Config) -> Problems:
    for setting in settings:
        yield from _within((setting,), _names_in_list(getattr(section, setting) or (), config))


def _names_in_list(names: tuple[str, ...], config: Config) -> Problems:
    """`deny: a, b` is one pattern to YAML, and would deny nothing."""
    for position, name in enumerate(names):
        if _LIST_SYNTAX.search(name) and not any(
            name in (alias, model.name) for upstream in config.upstreams for alias, model in upstream.models.items()
        ):
            yield (position,), f"{_LOOKS_LIKE_A_LIST}. In a pattern, ? stands for a space or a comma"


def _split(model: str, shares: dict[str, float], config: Config) -> Problems:
    if not math.isclose(total := sum(shares.values()), 100):
        yield (), f"the shares are percentages, and must add up to 100, not {total:g}"
    for name in dict.fromkeys((model, *shares)):
        if not any(
            name in each.models or first_match(each.allow or (() if each.models else ("*",)), name)
            for each in config.upstreams
        ):
            known = [alias for each in config.upstreams for alias in each.models]
            yield (), f"no upstream serves the model '{name}'{suggest(name, known) if known else ''}"


def _rules(rules: Rules, config: Config) -> Problems:
    yield from _lists(rules, ("allow", "deny", "mcp"), config)
    servers = [server.name for server in config.mcp_servers]
    for position, pattern in enumerate(rules.mcp or ()):
        server, _, tools = pattern.partition("/")
        if not tools and pattern != "*":
            yield ("mcp", position), "must be SERVER/TOOL, such as tickets/* for all of a server's tools"
        elif _SERVER_NAME.fullmatch(server) and server.lower() not in map(str.lower, servers):
            advice = suggest(server, servers) if servers else "; the file has no `mcp_servers`"
            yield ("mcp", position), f"does not start with the name of an MCP server{advice}"
    upstream_names = {upstream.name for upstream in config.upstreams}
    for position, name in enumerate(rules.upstreams or ()):
        if name not in upstream_names:
            yield ("upstreams", position), f"is not the name of an upstream{suggest(name, sorted(upstream_names))}"
    header = rules.user_header
    if header and (header.lower() in _CREDENTIAL_HEADERS or not _HEADER_NAME.fullmatch(header)):
        yield ("user_header",), "must name a header that holds no credential"
    if rules.expires:
        try:
            expiry_of(rules.expires)
        except ValueError:
            advice = "A managed key can also be given an age, such as 90d or 3mo"
            yield ("expires",), f"must be a date or a time, such as 2027-06-30 or 2027-06-30T18:00:00Z. {advice}"


def _guard(guard: Guard, config: Config, checks: Checks) -> Problems:
    if not guard.detect and not guard.pattern:
        yield (), "needs `detect` or `pattern`"
    for position, pattern in enumerate(guard.pattern):
        if problem := checks.pattern(pattern):
            yield ("pattern", position), problem
    # A managed key may be made later, so `gateway check` only warns of a name that it does not know.
    for position, name in enumerate(guard.keys or () if config.stores_keys else ()):
        if re.search("[,;]", name) and all(key.name != name for key in config.keys or ()):  # a space is usual in one
            yield ("keys", position), _LOOKS_LIKE_A_LIST
    named = {"key": () if config.stores_keys else guard.keys, "team": guard.teams}
    for noun, owners in (("key", config.keys or ()), ("team", config.teams)):
        known = [owner.name for owner in owners]
        for position, name in enumerate(named[noun] or ()):
            if name not in known:
                advice = suggest(name, known) if known else f"; the file has no `{noun}s`"
                yield (f"{noun}s", position), f"is not the name of a {noun}{advice}"


def _receiver(receiver: Receiver, earlier: tuple[Receiver, ...]) -> Problems:
    if not is_http_url(receiver.url):
        yield ("url",), _NOT_HTTP
    elif any((other.url, other.format) == (receiver.url, receiver.format) for other in earlier):
        yield ("url",), "is used twice"
    if receiver.secret:
        try:
            webhook_key(receiver.secret)
        except ValueError:
            yield ("secret",), "must be whsec_ and then base64, such as what `openssl rand -base64 32` prints"


def _upstream(upstream: Upstream) -> Problems:
    if upstream.url is not None:
        yield from _url(upstream.url)
    if not (upstream.api_key or "").isprintable():
        yield ("api_key",), "must not hold a line break or other control character"
    yield from _headers(upstream.headers)
    for timeout, seconds in upstream.timeouts.items():
        if seconds == 0 and timeout != "queue":
            yield ("timeouts", timeout), "must be a number above 0"
    for position, name in enumerate(upstream.drop_params):
        if name in ("model", "messages", "prompt", "input"):
            yield ("drop_params", position), f"a request cannot do without '{name}'"
    for name, model in upstream.models.items():
        yield from _within(("models", name), _model(model))


def _mcp_server(server: McpServer, config: Config) -> Problems:
    if not _SERVER_NAME.fullmatch(server.name):
        yield ("name",), "is a part of an address, and must be made of letters, digits, _, - and ."
    if server.url is None:
        yield (), "needs `url`"
    else:
        yield from _url(server.url)
    yield from _headers(server.headers)
    yield from _lists(server, ("allow", "deny"), config)


def _headers(headers: dict[str, str]) -> Problems:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or not value.isprintable():
            yield ("headers", name), "is not a valid HTTP header"


def _url(url: str) -> Problems:
    if not is_http_url(url):
        yield ("url",), _NOT_HTTP
    elif urlsplit(url).username is not None:
        yield ("url",), "must not hold a user name or password: use `api_key` or `headers`"


def _template_files(config: Config, checks: Checks) -> Problems:
    check_once = functools.cache(checks.template)  # many models may share a file
    for position, upstream in enumerate(config.upstreams):
        for name, model in upstream.models.items():
            if model.template is None or model.template in BUILT_IN_TEMPLATES:
                continue
            where = ("upstreams", position, "models", name, "template")
            if not os.path.isfile(model.template):
                yield where, f"must be one of {', '.join(BUILT_IN_TEMPLATES)}, or the path of an existing file"
            elif problem := check_once(model.template):
                yield where, problem


def _model(model: Model) -> Problems:
    sections = {"defaults": model.defaults, "overrides": model.overrides}
    for section, values in sections.items():
        for name in values.keys() & _RESERVED_PARAMETERS:
            yield (section, name), "cannot be set here"
    for section, values in (*sections.items(), ("initial_messages", {"messages": list(model.initial_messages)})):
        try:
            check_settings(values)
        except ApiError as error:
            yield (section,), error.message
