"""Whether a request costs more among many managed keys and end users than with one of each."""

import json
import sys
from contextlib import ExitStack
from functools import partial

from bench.rig import alternate, running_proxy, running_upstream
from bench.shapes import QUOTA, SHAPES, TEAM
from gateway.audit.record import timestamp
from gateway.config.schema import key_digest
from gateway.db import connect
from gateway.keys.store import KeyChange, KeyStore, Secret, StoredKey

KEYS, TEAMS, USERS = 10_000, 100, 100_000


def organise(keys, teams, folder):
    """Replace the file's keys with managed ones, in teams that limit each user."""
    path = folder / "config.yaml"
    config = json.loads(path.read_text())
    del config["keys"]
    config |= {"managed_keys": True, "teams": [TEAM | {"name": f"team-{number}"} for number in range(teams)]}
    path.write_text(json.dumps(config))
    with connect(folder / "gateway.db", "create") as db:
        for number in range(keys):
            secrets = (Secret(key_digest(f"sk-bench-{number}")),)
            key = StoredKey(f"key-{number}", QUOTA | {"team": f"team-{number % teams}"}, secrets, timestamp())
            KeyStore(db).change(
                key.name, lambda _, key=key: KeyChange(key, {"action": "add", "key": key.name}), "bench"
            )


def report_organisation(rounds, seconds):
    shape, proxies = SHAPES["small"], []
    with running_upstream("plain") as upstream, ExitStack() as stack:
        proxies.append(stack.enter_context(running_proxy("gateway", upstream)))
        for keys, teams, users in (1, 1, 1), (KEYS, TEAMS, USERS):
            proxy = stack.enter_context(running_proxy("gateway", upstream, partial(organise, keys, teams)))
            proxy.keys, proxy.users = keys, users
            proxies.append(proxy)
        plain, small, large = proxies
        while large.sent < USERS:
            print(f"{large.sent:,} users have asked", file=sys.stderr)
            large.measure(shape, 10)
        one, without, many = alternate([small, plain, large], shape, rounds, seconds)
    print("| Gateway | CPU ms | To one of each | Resident MB |\n|---|--:|--:|--:|")
    print(f"| One managed key, team and user | {one.cpu_ms:.3f} | | {one.memory_mb:.0f} |")
    for title, result in (f"{KEYS:,} keys, {TEAMS} teams, {USERS:,} users", many), ("No limits or teams", without):
        print(f"| {title} | {result.cpu_ms:.3f} | {result.ratio_to(one)} | {result.memory_mb:.0f} |")
