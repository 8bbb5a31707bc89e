"""Measures the gateway's CPU time beside other proxies. Needs Linux, two cores, wrk and nginx."""

import argparse
import os
import shutil
import sys

from bench.contenders import CONTENDERS, ONLY_IN_NAMESPACE, install_peers
from bench.hostile import report_hostile
from bench.network import keep_to_loopback
from bench.organisation import report_organisation
from bench.postgres import report_postgres
from bench.profile import PY_SPY, report_profile
from bench.rig import LOAD_CORE, PROXY_CORE, alternate, running_shape
from bench.scale import report_scale
from bench.shapes import SHAPES


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), metavar="SHAPE", help="any of %(choices)s"
    )
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--seconds", type=positive, default=1, help="the length of a round")
    jobs = parser.add_mutually_exclusive_group()
    jobs.add_argument("--with", dest="others", nargs="*", choices=list(CONTENDERS)[2:], default=["nginx"])
    jobs.add_argument(
        "--against-release",
        action="store_true",
        help="compare with the last release alone. It is installed from git, unless RELEASE_VENV names its environment",
    )
    jobs.add_argument("--postgres", action="store_true", help="compare a log in PostgreSQL with one in SQLite")
    jobs.add_argument("--organisation", action="store_true", help="compare many keys and users with one of each")
    jobs.add_argument("--scale", action="store_true", help="measure start time, memory and growth")
    jobs.add_argument("--profile", action="store_true", help="show where the time goes; needs py-spy")
    jobs.add_argument(
        "--hostile", nargs="*", metavar="WORD", help="measure how large inputs delay others; words choose among them"
    )
    return parser.parse_args()


def require(*programs):
    if missing := sorted({program for program in programs if not shutil.which(program)}):
        hint = "\nOn Debian and Ubuntu, `apt-get install wrk` installs wrk." if "wrk" in missing else ""
        sys.exit(f"The benchmark needs these programs on PATH: {', '.join(missing)}{hint}")


def prepare_contenders(names):
    needs = {"nginx": ["nginx"], "release": ["git"], "portkey": ["node", "npm"]}
    require(*(program for name in names for program in needs.get(name, ())))
    install_peers(names)
    if ONLY_IN_NAMESPACE.intersection(names):
        require("unshare", "ip")
        os.sched_setaffinity(0, {LOAD_CORE, PROXY_CORE})  # the new start must see both
        keep_to_loopback()


def report_comparison(shapes, names, rounds, seconds):
    prepare_contenders(names)
    print("| Shape | Proxy | CPU ms | Of that, indexing | Gateway to it | p50 ms | p99 ms | Resident MB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for shape in shapes:
        able = [name for name in names if not shape.why_not(name)]
        report_shape(shape, [*able, "without"] if shape.settings else able, rounds, seconds)


def report_shape(shape, names, rounds, seconds):
    with running_shape(shape, names) as proxies:
        results = dict(zip(names, alternate(proxies, shape, rounds, seconds), strict=True))
    for name, result in results.items():
        ratio = "" if name == "gateway" else results["gateway"].ratio_to(result)
        figures = f"{result.cpu_ms:.3f} | {result.index_ms:.3f} | {ratio}"
        figures += f" | {result.p50_ms:.2f} | {result.p99_ms:.2f} | {result.memory_mb:.0f}"
        print(f"| {shape.title if name == names[0] else ''} | {name} | {figures} |", flush=True)


def main():
    arguments = parse_arguments()
    shapes, rounds, seconds = [SHAPES[name] for name in arguments.shapes], arguments.rounds, arguments.seconds
    if arguments.hostile is not None:
        require("taskset", "prlimit")
        report_hostile(arguments.hostile)
        return
    require("taskset", "wrk")
    if PROXY_CORE == LOAD_CORE:
        sys.exit("The benchmark needs two cores.")
    os.sched_setaffinity(0, {LOAD_CORE})
    if arguments.profile:
        require(PY_SPY)
        report_profile(shapes)
    elif arguments.postgres:
        report_postgres(shapes, rounds, seconds)
    elif arguments.organisation:
        report_organisation(rounds, seconds)
    elif arguments.scale:
        report_scale(rounds, seconds)
    else:
        others = ["release"] if arguments.against_release else ["bare", *arguments.others]
        report_comparison(shapes, list(dict.fromkeys(["gateway", *others])), rounds, seconds)


main()
