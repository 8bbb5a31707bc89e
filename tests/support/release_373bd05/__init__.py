"""What release 373bd05 wrote. Never edit these files to make a test pass. `make.py` says how they came about.

- `config.yaml` is the file that it ran under.
- `sqlite.db.xz` is its SQLite log, and `postgres.sql.xz` a dump of its PostgreSQL log of the same traffic.
- `sqlite.json.xz` and `postgres.json.xz` have what it read from each, and the ids, secrets and head that it gave out.
"""

import hashlib
import json
import lzma
import subprocess
from pathlib import Path

from testbed.provision import postgresql

FOLDER = Path(__file__).parent
CONFIG = (FOLDER / "config.yaml").read_text()
ERASED_USER, ERASED_TEXT = "u-forgotten", "My locker code is zebra-7741"
PRUNED_TEXT, DELETED_TEXT = "Outlived by its row", "Gone with its row"


def expected(engine):
    return json.loads(_unpacked(f"{engine}.json.xz"))


def restore_sqlite(path):
    path.write_bytes(_unpacked("sqlite.db.xz"))


def restore_postgres(url):
    psql = [
        postgresql() / "psql",
        "--no-psqlrc",
        "--single-transaction",
        "--set",
        "ON_ERROR_STOP=1",
        "--file",
        "-",
        url,
    ]
    subprocess.run(psql, input=_unpacked("postgres.sql.xz"), stdout=subprocess.DEVNULL, check=True)


def abridged(value):
    """With a digest in place of each long text. It takes megabytes of text before a log is indexed."""
    if isinstance(value, dict):
        return {name: abridged(item) for name, item in value.items()}
    if isinstance(value, list):
        return [abridged(item) for item in value]
    if isinstance(value, str) and len(value) > 100_000:
        return f"sha256:{hashlib.sha256(value.encode()).hexdigest()}"
    return value


def _unpacked(name):
    return lzma.decompress((FOLDER / name).read_bytes())
