"""Runs the guards' built-in detectors over real text on this machine, and counts the files that each would catch.

The corpora hold no live secret, card number or IBAN, but they do hold addresses and test keys. So a match is not
always a false alarm: `--show DETECTOR` prints matches, to be labelled.
"""

import argparse
import gzip
import os
import random
import sysconfig
from pathlib import Path

from gateway.guards.detectors import BUILT_IN
from gateway.guards.texts import plain, readings_of, windows_of

_CONTEXT_BYTES = 30


def texts_under(folder, suffix=""):
    """Each distinct file of UTF-8 text, unpacked if it is gzipped."""
    seen = set()
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {"site-packages", "dist-packages", "__pycache__"})
        for path in (Path(parent, name) for name in sorted(names) if name.endswith(suffix)):
            try:
                text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
            except (OSError, UnicodeDecodeError):
                continue
            if text and "\0" not in text and hash(text) not in seen:
                seen.add(hash(text))
                yield path, text


def first_matches(text):
    """For each detector that matches, its first match with what surrounds it."""
    found = {}
    for window in windows_of(text):
        reading = plain(readings_of(window)[-1])
        for name in BUILT_IN.keys() - found.keys():
            if span := next((span for each in BUILT_IN[name] for span in each.spans_in(reading)), None):
                found[name] = reading[max(span[0] - _CONTEXT_BYTES, 0) : span[1] + _CONTEXT_BYTES]
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.false_alarms", description=__doc__)
    parser.add_argument("folders", nargs="*", help="in place of the standard library and /usr/share/doc")
    parser.add_argument("--show", nargs="+", choices=BUILT_IN, default=[], help="print each file's first match")
    parser.add_argument("--sample", type=int, default=50, help="at most this many for each corpus and detector")
    arguments = parser.parse_args()
    corpora = {folder: texts_under(folder) for folder in arguments.folders} or {
        "Python's standard library": texts_under(sysconfig.get_path("stdlib"), ".py"),
        "/usr/share/doc": texts_under("/usr/share/doc"),
    }
    print(f"| Corpus | Files | MB | {' | '.join(BUILT_IN)} |\n|---|{'--:|' * (2 + len(BUILT_IN))}")
    for title, texts in corpora.items():
        files = size = 0
        caught = {name: [] for name in BUILT_IN}
        for path, text in texts:
            files, size = files + 1, size + len(text.encode())
            for name, match in first_matches(text).items():
                caught[name].append(f"{name} {path}: {match!r}")
        print(f"| {title} | {files:,} | {size / 1e6:.0f} | {' | '.join(str(len(each)) for each in caught.values())} |")
        for name in arguments.show:
            sample = random.Random(0).sample(caught[name], min(arguments.sample, len(caught[name])))
            print(*sorted(sample), sep="\n")


if __name__ == "__main__":
    main()
