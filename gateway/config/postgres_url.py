"""The address of a PostgreSQL log. It needs no driver, so that a configuration can be read without the extra."""

from urllib.parse import parse_qsl, urlencode, urlsplit

_SCHEMES = ("postgresql://", "postgres://")
_PLACE = ("host", "port", "dbname")  # as parameters, these win over the rest of the URL
_UNREADABLE = "must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any of @ / ? # % in the password as %XX"


class PostgresUrl:
    """As text it has only the user and the place, so it is safe in any message. Only `reveal` gives all of it."""

    __slots__ = ("_shown", "_url")

    def __init__(self, url: str) -> None:
        """Raises a ValueError that quotes nothing, since the fault may be that a password is in the wrong place."""
        try:
            parts = urlsplit(url)
            parameters = parse_qsl(parts.query, strict_parsing=True)
        except ValueError:
            raise ValueError(_UNREADABLE) from None
        credentials, _, hosts = parts.netloc.rpartition("@")
        ports = [host.rpartition("]")[2].partition(":")[2] for host in hosts.split(",")]
        has_stray_at = "@" in credentials + parts.path + parts.query + parts.fragment
        if has_stray_at or parts.fragment or not all(map(_is_port, filter(None, ports))):
            raise ValueError(_UNREADABLE)
        user = credentials.partition(":")[0]
        self._url = url
        place = urlencode([(name, value) for name, value in parameters if name in _PLACE], safe="/")
        self._shown = f"{parts.scheme}://{user and user + '@'}{hosts}{parts.path}{place and '?' + place}"

    @staticmethod
    def is_one(text: str) -> bool:
        return text.lower().startswith(_SCHEMES)

    def reveal(self) -> str:
        return self._url

    def __repr__(self) -> str:
        return self._shown

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PostgresUrl) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)


def _is_port(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 5 and int(text) < 65536
