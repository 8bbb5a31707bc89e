"""What libpq is given for a URL: all that the URL says, over the gateway's defaults."""

import os
import re
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import psycopg
from psycopg.conninfo import conninfo_to_dict

from gateway.config.postgres_url import PostgresUrl
from gateway.db.connection import StoreUnavailable

CONNECT_SECONDS = 5
_KEYWORDS = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}


def connection_parameters(url: PostgresUrl) -> dict[str, Any]:
    parameters: dict[str, Any] = {"fallback_application_name": "llm-audit-gateway"}
    if "PGCONNECT_TIMEOUT" not in os.environ:
        parameters["connect_timeout"] = CONNECT_SECONDS
    parameters |= _stated_in(url) | {"client_encoding": "UTF8"}
    is_certificate_set = any(
        parameters.get(name, os.environ.get(f"PG{name.upper()}")) for name in ("sslcert", "sslcertmode")
    )
    if not is_certificate_set and _is_home_unreadable():
        parameters["sslcertmode"] = "disable"  # libpq would give up TLS over a certificate that may be there
    if parameters.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) == "system":
        _share_system_certificates()
    return parameters


def _stated_in(url: PostgresUrl) -> dict[str, Any]:
    """A parameter that libpq does not know is a setting of the server, which refuses one that it does not know."""
    parts = urlsplit(url.reveal())
    credentials, _, hosts = parts.netloc.rpartition("@")
    try:
        stated: dict[str, Any] = conninfo_to_dict(f"postgresql://{hosts}{parts.path}")
    except psycopg.Error:
        raise StoreUnavailable("the URL has a part that is not valid") from None
    user, _, password = map(unquote, credentials.partition(":"))
    stated |= {name: value for name, value in (("user", user), ("password", password)) if value}
    settings = []
    for name, value in parse_qsl(parts.query):
        if name in _KEYWORDS:
            stated[name] = value
        elif name == "database":
            stated.setdefault("dbname", value)
        elif (name, value) == ("ssl", "true"):
            stated.setdefault("sslmode", "require")
        else:
            settings.append("-c " + re.sub(r"[\\\s]", r"\\\g<0>", f"{name}={value}"))
    if settings:
        stated["options"] = " ".join([stated.get("options", ""), *settings])
    return stated


def _is_home_unreadable() -> bool:
    try:
        os.stat(Path("~/.postgresql/postgresql.crt").expanduser())
    except (OSError, RuntimeError) as error:
        return isinstance(error, PermissionError)
    return False


def _share_system_certificates() -> None:
    """The driver brings its own OpenSSL, which looks where the machine that built it kept them."""
    paths = ssl.get_default_verify_paths()
    for variable, path in (("SSL_CERT_FILE", paths.cafile), ("SSL_CERT_DIR", paths.capath)):
        if path:
            os.environ.setdefault(variable, path)
