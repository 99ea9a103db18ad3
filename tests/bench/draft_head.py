#!/usr/bin/env python3
"""What a head for multi-token prediction costs and gains, with the shapes of Qwen3.5-2B and random weights.

cargo build --release && tests/bench/draft_head.py MODELS

A random head guesses wrong. A bias on one token makes every guess right, and lets n-grams guess it with no head to run.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from harness import NO_SPECULATION, Server, processor, serve, tokens
from shapes import real_or_random

THREADS, ROUNDS, PROMPT_TOKENS, ANSWER_TOKENS = 2, 3, 128, 128
FAVOURITE = 1000


class Timing(NamedTuple):
    prefill: float
    token: float
    step: float
    accepted: int


def timing(server: Server, prompt: list[int], **fields: Any) -> Timing:
    timings = server.complete(prompt, ANSWER_TOKENS, cache_prompt=False, **fields)[1]["timings"]
    accepted = timings.get("draft_n_accepted", 0)
    # The first token comes from the prefill.
    decoded = ANSWER_TOKENS - 1
    decode = timings["predicted_ms"]
    return Timing(timings["prompt_ms"], decode / decoded, decode / (decoded - accepted), accepted)


def main(models: str) -> None:
    file = real_or_random(Path(models, "Qwen3.5-2B-MTP.gguf"))
    biased = {"logit_bias": [[FAVOURITE, 100]]}
    rounds = []
    with ExitStack() as stack:
        plain, head, auto = (
            stack.enter_context(serve(file, "-t", THREADS, "-c", 1024, "-np", 1, *flags))
            for flags in [NO_SPECULATION, ("--spec-type", "draft-mtp"), ("--draft-max", 3)]
        )
        for _ in range(ROUNDS):
            prompt = tokens(PROMPT_TOKENS)
            wrong = timing(head, prompt)
            base = timing(plain, prompt)
            checking = timing(auto, prompt[:-16] + [FAVOURITE] * 16, **biased)
            right = timing(head, prompt, **biased)
            ratios = [checking.step / base.step, base.token / wrong.token, base.token / right.token]
            rounds.append([*ratios, base.prefill / wrong.prefill, 1e3 / base.token, wrong.accepted, checking.accepted])
    checks, all_wrong, all_right, prefill, speed, lucky, checked = map(median, zip(*rounds, strict=True))
    print(f"{processor()}, {THREADS} threads, medians of {ROUNDS}. Plain decode: {speed:.1f} tokens/s.")
    print(f"Checking three guesses: {checks:.2f} plain steps ({checked} of {ANSWER_TOKENS} tokens were guessed)")
    print(f"Decode with wrong guesses: {all_wrong:.3f}× ({lucky} were right by chance)")
    print(f"Decode with right guesses: {all_right:.2f}×")
    print(f"Prefill: {prefill:.2f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
