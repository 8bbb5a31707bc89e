"""python -m testbed.fuzz [TARGET…] --seconds N --seed S"""

import json
import sys
import time
from pathlib import Path

import click
import msgspec

from testbed.fuzz.targets import CASES, TARGETS, draw
from testbed.fuzz.watch import fault_of


@click.command()
@click.argument("targets", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seconds", default=60.0, show_default=True, help="Of CPU time, shared evenly between the targets.")
@click.option("--seed", default=0, show_default=True)
@click.option("--out", type=Path, default=".cache/fuzz", show_default=True, help="The folder for faulty inputs.")
@click.option("--replay", type=click.File(), help="Run one saved input again, and print its traceback.")
def main(targets, seconds, seed, out, replay):
    """Fuzz the targets, or all of them. Exits with 1 if there was a fault."""
    if replay:
        saved = json.load(replay)
        fault = fault_of(msgspec.convert(saved["case"], CASES[saved["type"]]).run)
        click.echo(fault.trace if fault else "No fault.")
        sys.exit(bool(fault))
    targets = targets or list(TARGETS)
    click.echo(f"{'target':14}{'runs':>9}{'seconds':>9}{'CPU':>9}{'faults':>8}")
    faults = [_fuzz(target, seconds / len(targets), seed, out) for target in targets]
    sys.exit(any(faults))


def _fuzz(target, seconds, seed, folder):
    """Returns the distinct faults, each with the file that holds its shortest input."""
    started, cpu_started = time.monotonic(), time.process_time()
    faults, runs = {}, 0
    while time.process_time() - cpu_started < seconds:
        case, work = draw(target, seed, runs)
        if fault := fault_of(work):
            path = faults.setdefault(fault.kind, folder / f"{target}-{seed}-{runs}.json")
            _save_if_shorter(path, case, fault)
        runs += 1
    spent, cpu = time.monotonic() - started, time.process_time() - cpu_started
    click.echo(f"{target:14}{runs:9}{spent:9.1f}{cpu:9.1f}{len(faults):8}")
    for kind, path in faults.items():
        click.echo(f"  {kind}  {path}")
    return faults


def _save_if_shorter(path, case, fault):
    text = json.dumps({"fault": fault._asdict(), "type": type(case).__name__, "case": msgspec.to_builtins(case)})
    if not path.exists() or len(text) < path.stat().st_size:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


if __name__ == "__main__":
    main()
