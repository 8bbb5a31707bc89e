"""Where a log is: a SQLite file, or a PostgreSQL database. Also how long the key of its seal must be."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.config.postgres_url import PostgresUrl

if TYPE_CHECKING:
    Database = Path | PostgresUrl
else:

    class Database:
        """Stands for the union, which msgspec does not allow in the configuration's structs."""


MIN_SEAL_KEY_LENGTH = 32
SHORT_SEAL_KEY = f"must have at least {MIN_SEAL_KEY_LENGTH} characters. `openssl rand -hex 32` makes one"

# Any URL, also inside quotes; USER:PASSWORD@HOST; and libpq's `host=... password=...`.
_NOT_A_PATH = re.compile(r"://|^\W*postgres(ql)?:|^[^/\\:]+:[^/\\]*@|(^|\s)(host|dbname|password)\s*=")


def parse_database(text: str) -> Database:
    """Raises a ValueError that quotes nothing. A mistyped URL must not become a file that is named after a password."""
    if PostgresUrl.is_one(text):
        return PostgresUrl(text)
    if not text or _NOT_A_PATH.search(text):
        raise ValueError("must be a path, or a URL that starts with postgresql://")
    return Path(text)
