#!/usr/bin/env python3
"""The 8-bit KV cache beside the f16 one, in alternating runs: speed on a long prompt, and perplexity.

    tests/bench/cache.py MODEL.gguf [--rounds N] [--perplexity TEXT]

If MODEL is missing and shapes.py knows its name, it gets random weights.
"""

import argparse
import subprocess
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import NO_SPECULATION, TALLOW, processor, serve, tokens
from shapes import real_or_random

CACHE_TYPES = ["f16", "q8_0"]
PROMPT_TOKENS = 4096
GENERATED_TOKENS = 128


class Speeds(NamedTuple):
    prefill: float
    decode: float


def flags(cache_type: str) -> list[str]:
    return ["-ctk", cache_type, "-ctv", cache_type]


def speeds(model: Path, cache_type: str, threads: int) -> Speeds:
    """Tokens a second, by the client's clock. The second request finds its prompt in the cache."""
    with serve(model, "-t", threads, "-c", PROMPT_TOKENS + 256, *NO_SPECULATION, *flags(cache_type)) as server:
        server.complete(tokens(32), 4)
        prompt = tokens(PROMPT_TOKENS)
        prefill_seconds, _ = server.complete(prompt, 1)
        decode_seconds, _ = server.complete(prompt, GENERATED_TOKENS)
    return Speeds(PROMPT_TOKENS / prefill_seconds, GENERATED_TOKENS / decode_seconds)


def perplexity(model: Path, cache_type: str, text: Path) -> float:
    command = [TALLOW, "perplexity", str(model), "-f", str(text), "-c", "1024", *flags(cache_type)]
    return float(subprocess.check_output(command, text=True).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", type=Path, metavar="TEXT", help="also compare perplexity on this text")
    args = parser.parse_args()
    model = real_or_random(args.model)

    samples: dict[str, list[Speeds]] = {cache_type: [] for cache_type in CACHE_TYPES}
    for _ in range(args.rounds):
        for cache_type, runs in samples.items():
            runs.append(speeds(model, cache_type, args.threads))

    print(f"{processor()}, {args.threads} threads, tokens a second, medians of {args.rounds}\n")
    print("| Measure | f16 | q8_0 | Change |\n|---|---|---|---|")
    for work in Speeds._fields:
        f16, q8_0 = (median(getattr(run, work) for run in runs) for runs in samples.values())
        print(f"| {work.capitalize()} | {f16:.1f} | {q8_0:.1f} | {q8_0 / f16:.2f}× |", flush=True)
    if args.perplexity:
        f16, q8_0 = (perplexity(model, cache_type, args.perplexity) for cache_type in CACHE_TYPES)
        print(f"| Perplexity | {f16:.4f} | {q8_0:.4f} | {q8_0 / f16 - 1:+.2%} |")


if __name__ == "__main__":
    main()
