#!/usr/bin/env python3
"""This build against another build of Tallow, on the rows of speed.py, in alternating runs.

    tests/bench/compare.py MODELS OTHER_BINARY [--rounds N] [--rows INDEX ...]

MODELS is as for speed.py.
"""

import argparse
from pathlib import Path

from harness import TALLOW, processor
from shapes import real_or_random
from speed import ROWS, tallow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("other", metavar="OTHER_BINARY")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(ROWS)), metavar="INDEX")
    args = parser.parse_args()
    rows = [ROWS[index] for index in args.rows]
    files = {row.model: real_or_random(args.models / f"{row.model}.gguf") for row in rows}

    print(f"{processor()}, {args.threads} threads, tokens a second, medians of {args.rounds}\n")
    print("| Work | Model | This build | The other | Ratio |\n|---|---|---|---|---|")
    builds = [("this", TALLOW), ("other", args.other)]
    for row in rows:
        for _ in range(args.rounds):
            for name, binary in builds:
                row.note(name, tallow(row, files[row.model], args.threads, binary))
            # Neither build always runs first.
            builds.reverse()
        this = row.speed("this")
        other = row.speed("other")
        print(f"| {row.work} | {row.model} | {this:.1f} | {other:.1f} | {this / other:.3f}× |", flush=True)


if __name__ == "__main__":
    main()
