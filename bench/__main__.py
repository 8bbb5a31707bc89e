"""Measures the gateway's CPU time beside other proxies. Needs Linux, two cores, wrk and nginx."""

import argparse
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

from bench.contenders import CONTENDERS, install_peers
from bench.postgres import report_postgres
from bench.profile import report_profile
from bench.rig import LOAD_CORE, PROXY_CORE, SHAPES, alternate, running_proxy, running_upstream
from bench.scale import report_scale


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    rivals = parser.add_mutually_exclusive_group()
    rivals.add_argument("--with", dest="others", nargs="*", choices=list(CONTENDERS)[2:], default=["nginx"])
    rivals.add_argument("--against-release", action="store_true", help="compare with the last release alone")
    rivals.add_argument("--postgres", action="store_true", help="compare a log in PostgreSQL with one in SQLite")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=2, help="the length of a round")
    parser.add_argument("--scale", action="store_true", help="measure start time, memory and growth instead")
    parser.add_argument("--profile", action="store_true", help="show where the time goes instead; needs py-spy")
    return parser.parse_args()


def keep_to_loopback():
    """Start again in a network namespace that has no other interface."""
    if [name for _, name in socket.if_nameindex() if not name.startswith(("lo", "sit", "tunl", "ip6tnl"))]:
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", sys.executable, "-m", "bench", *sys.argv[1:]])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def report_shape(shape, names, rounds, seconds):
    if shape.mode != "plain":
        names = [name for name in names if name != "portkey"]  # its streams fail on Node 20
        seconds = max(seconds, 4)  # a paced stream lasts 2 s, and so can a burst through LiteLLM
    if shape.mode == "paced":
        names = [name for name in names if name != "litellm"]  # it cannot keep this pace on one core
    with running_upstream(shape.mode) as upstream, ExitStack() as stack:
        proxies = [stack.enter_context(running_proxy(name, upstream)) for name in names]
        results = alternate(proxies, shape, rounds, seconds)
    for name, result in zip(names, results, strict=True):
        figures = f"{result.cpu_ms:.3f} | {result.ratio if name != names[0] else ''}"
        figures += f" | {result.p50_ms:.2f} | {result.p99_ms:.2f} | {result.memory_mb:.0f}"
        print(f"| {shape.title if name == names[0] else ''} | {name} | {figures} |", flush=True)


def main():
    arguments = parse_arguments()
    names = ["release", "gateway"] if arguments.against_release else ["bare", "gateway", *arguments.others]
    needed = {"wrk", "taskset"} | {"nginx"}.intersection(names)
    if "release" in names:
        needed.add("git")
    if arguments.profile:
        needed.add("py-spy")
    if "portkey" in names:
        needed |= {"node", "npm", "unshare", "ip"}
    if missing := [program for program in sorted(needed) if not shutil.which(program)]:
        sys.exit(f"The benchmark needs these programs on PATH: {', '.join(missing)}")
    if PROXY_CORE == LOAD_CORE:
        sys.exit("The benchmark needs two cores.")
    install_peers(names)
    if "portkey" in names:
        keep_to_loopback()
    os.sched_setaffinity(0, {LOAD_CORE})
    if arguments.profile:
        report_profile([SHAPES[name] for name in arguments.shapes])
        return
    if arguments.postgres:
        report_postgres([SHAPES[name] for name in arguments.shapes], arguments.rounds, arguments.seconds)
        return
    if arguments.scale:
        report_scale(arguments.rounds, arguments.seconds)
        return
    print(f"| Shape | Proxy | CPU ms | To {names[0]} | p50 ms | p99 ms | Resident MB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.shapes:
        report_shape(SHAPES[name], names, arguments.rounds, arguments.seconds)


main()
