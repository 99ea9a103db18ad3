#!/usr/bin/env python3
"""Tallow against llama.cpp on a GPU, on a dense model and a mixture of experts. tests/gpu.sh runs this.

    compare   Both whole on the GPU, as medians of alternating runs.
    sweep     One run of each of Tallow's matmul variants, and of splits between the GPU and the CPU.

Tallow is timed by a client of /completion, so HTTP and sampling count. The peer's own clock counts neither.
"""

import argparse
import random
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import NO_SPECULATION, TALLOW, serve

STREAMS = 16
ROUNDS = 3


class Speeds(NamedTuple):
    """Tokens a second. Decode starts after a prompt of the length that is prefilled."""

    prefill: float
    decode: float
    streams: float


WORK = ["Prefill", "Decode", f"Decode, {STREAMS} streams"]


def tallow(args: argparse.Namespace, model: Path, flags: Sequence[str], generated: int) -> Speeds:
    def prompts(count: int) -> list[list[int]]:
        return [[random.randrange(100, 250) for _ in range(args.prompt)] for _ in range(count)]

    window = args.prompt + generated + 32
    with serve(model, "-c", window, "-np", STREAMS, *NO_SPECULATION, *args.flags.split(), *flags) as server:
        # A model whose kernels failed their check would be timed on the plain path, or on the CPU.
        if fault := re.search(r".*(runs instead|CPU instead|cannot be captured).*", server.log.read_text()):
            raise SystemExit(fault[0])

        def decode(streams: int) -> float:
            """The first request caches the prompts, and has the step's graph captured."""
            cached = prompts(streams)
            server.complete(cached, 2)
            return streams * generated / server.complete(cached, generated)[0]

        alone = decode(1)
        prefill = args.prompt / median(server.complete(prompt, 1)[0] for prompt in prompts(3))
        return Speeds(prefill, alone, decode(STREAMS))


def peer(args: argparse.Namespace, model: Path, flags: Sequence[str], generated: int) -> Speeds:
    # The first row warms it up. Its window is the total of all streams.
    lengths = ["-npp", args.prompt, "-ntg", generated, "-npl", f"1,1,{STREAMS}"]
    window = STREAMS * (args.prompt + generated + 256)
    command = [args.llama_batched_bench, "-m", model, "-fa", "on", "-c", window, *lengths, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    rows = [row.split("|") for row in re.findall(rf"^\|\s*{args.prompt} \|.*", done.stdout + done.stderr, re.MULTILINE)]
    if done.returncode or len(rows) != 3:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    _, alone, together = rows
    return Speeds(prefill=float(alone[6]), decode=float(alone[8]), streams=float(together[8]))


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |")


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def compare(args: argparse.Namespace) -> None:
    print_head("Model", "Work", "Tallow", "llama.cpp", "Ratio")
    for model in [args.dense, args.experts]:
        ours, theirs = [], []
        for _ in range(ROUNDS):
            theirs.append(peer(args, model, ["-ngl", "999"], args.generated))
            ours.append(tallow(args, model, ["-ngl", "all"], args.generated))
        for index, work in enumerate(WORK):
            own, other = (median(speeds[index] for speeds in runs) for runs in [ours, theirs])
            print_row(model.stem, work, f"{own:.1f}", f"{other:.1f}", f"{own / other:.2f}×")


def variants(args: argparse.Namespace) -> list[str]:
    """Tallow lists them when it is asked for one that it lacks."""
    command = [TALLOW, "run", str(args.dense), "Hi", *args.flags.split(), "--kernel", "matmul=?"]
    error = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    names: list[str] = re.findall(r"matmul=mma[\w-]*", error)
    if not names:
        raise SystemExit(f"Tallow named no variant:\n{error}")
    return names


def sweep(args: argparse.Namespace) -> None:
    print_head("Model", "Who", "Flags", *WORK)

    def show(model: Path, who: str, flags: Sequence[str], speeds: Speeds) -> None:
        print_row(model.stem, who, " ".join(flags), *(f"{speed:.1f}" for speed in speeds))

    for variant in variants(args):
        for model in [args.dense, args.experts]:
            flags = ["--kernel", variant]
            show(model, "Tallow", flags, tallow(args, model, flags, args.generated))
    # With a part on the CPU, a quarter of the tokens take long enough.
    generated = max(args.generated // 4, 2)
    for flags in [["-ngl", "999", "--cpu-moe"], ["-ngl", "999", "--n-cpu-moe", "1"], ["-ngl", "2"]]:
        show(args.experts, "Tallow", flags, tallow(args, args.experts, flags, generated))
        show(args.experts, "llama.cpp", flags, peer(args, args.experts, flags, generated))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["compare", "sweep"])
    parser.add_argument("dense", type=Path)
    parser.add_argument("experts", type=Path)
    parser.add_argument("--llama-batched-bench", required=True)
    parser.add_argument("-p", dest="prompt", type=int, default=512)
    parser.add_argument("-n", dest="generated", type=int, default=128)
    parser.add_argument("--flags", default="", help="more flags for Tallow")
    args = parser.parse_args()
    {"compare": compare, "sweep": sweep}[args.part](args)


if __name__ == "__main__":
    main()
