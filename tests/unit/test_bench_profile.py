"""The benchmark's profile follows the files as they are today."""

from bench.profile import HELPERS, NETWORK, PACKAGE, PARTS, REST, part_of
from testbed.harness import ROOT


def test_every_path_that_it_names_exists():
    paths = [*HELPERS, *(path for paths in PARTS.values() for path in paths)]
    assert [path for path in paths if not (ROOT / "gateway" / path).exists()] == []


def test_a_helpers_time_is_its_callers():
    loop, dumps = "run (/lib/asyncio/runners.py:1)", f"dumps ({PACKAGE}core/jsonio.py:1)"
    assert part_of([loop, f"scan ({PACKAGE}guards/inspector.py:1)", dumps, "search (/lib/re.py:1)"]) == "Guards"
    assert part_of([loop, f"run ({PACKAGE}routing/relay.py:1)", dumps]) == REST
    assert part_of([f"main ({PACKAGE}cli/serve.py:1)", loop]) == NETWORK
