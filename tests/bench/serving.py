#!/usr/bin/env python3
"""How the server behaves around its steps: the cache, monitoring, pauses, reloads, start-up and contention.

    cargo build --release
    tests/bench/serving.py MODELS [MEASURE ...] [--ollama PATH]

MODELS is as for speed.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

from harness import NO_SPECULATION, Server, free_port, processor, serve, tokens
from shapes import real_or_random

SMALL = "135M-Q8_0.gguf"
LARGE = "1.7B-Q4_K_M.gguf"
LARGEST = "1.7B-Q8_0.gguf"
Figures = Iterator[tuple[str, str]]


def ratio(first: Callable[[], float], second: Callable[[], float], rounds: int) -> float:
    """The median of `second` over `first`, run in turns."""
    return median(1 / first() * second() for _ in range(rounds))


@contextmanager
def repeating(work: Callable[[], object], pause: float) -> Iterator[None]:
    stop = threading.Event()

    def loop() -> None:
        while not stop.wait(pause):
            work()

    with ThreadPoolExecutor() as pool:
        done = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
            done.result()


def decode(server: Server, **fields: object) -> float:
    return server.complete(tokens(1), 96, **fields)[0]


def cache(args: argparse.Namespace) -> Figures:
    with serve(args.files[SMALL], "-t", 2, *NO_SPECULATION) as server:
        pairs = [[server.complete(prompt, 1)[0] for _ in range(2)] for prompt in map(tokens, [4000] * 3)]
    cold, warm = map(median, zip(*pairs, strict=True))
    yield (
        "First token of a repeated 4,000-token prompt",
        f"{cold / warm:.0f}× sooner: {warm * 1e3:.0f} ms, not {cold:.1f} s",
    )


def monitoring(args: argparse.Namespace) -> Figures:
    with serve(args.files[LARGE], "-t", 2, *NO_SPECULATION) as server:
        times: list[float] = []
        with repeating(lambda: times.extend(server.timed(path)[0] for path in ["/metrics", "/slots", "/health"]), 0.05):
            step = min(server.complete(tokens(512), 1)[0] for _ in range(2))
        figure = f"median {median(times) * 1e3:.1f} ms, at most {max(times) * 1e3:.0f} ms"
        yield f"`/metrics`, `/slots` and `/health` during a step of {step:.1f} s", figure
        before = server.cpu_seconds()
        time.sleep(5)
        yield "An idle server", f"{(server.cpu_seconds() - before) / 5:.1%} of a core"
    with serve(args.files[SMALL], "-t", 2, *NO_SPECULATION) as server:

        def scraped() -> float:
            with repeating(lambda: server.timed("/metrics"), 0.1):
                return decode(server)

        yield "Decode time with `/metrics` scraped at 10 Hz", f"{ratio(lambda: decode(server), scraped, 75) - 1:+.1%}"


def pauses(args: argparse.Namespace) -> Figures:
    with serve(args.files[SMALL], "-t", 2, *NO_SPECULATION) as server, ThreadPoolExecutor() as pool:
        with server.open("/completion", {"prompt": [5], "stream": True, "ignore_eos": True}) as running:
            running.readline()
            long, arrivals = pool.submit(server.complete, tokens(4000), 1), [time.perf_counter()]
            while not long.done():
                if running.readline().strip():
                    arrivals.append(time.perf_counter())
        pause, prefill = max(b - a for a, b in pairwise(arrivals)), long.result()[0]
    yield "A stream's longest pause during a 4,000-token prefill", f"{pause * 1e3:.0f} ms, {pause / prefill:.1%} of it"


def reloads(args: argparse.Namespace) -> Figures:
    with serve(args.files[LARGE], "-t", 2, *NO_SPECULATION) as server:
        messages = [{"role": "user", "content": "Tell me about the sea. " * 40}]

        def ask(window: int) -> float:
            options = {"num_ctx": window, "num_predict": 1}
            return server.timed(
                "/api/chat", {"model": "model", "messages": messages, "stream": False, "options": options}
            )[0]

        cold = ask(2048)
        # In each round the first request changes the window, and the second keeps it.
        changed, kept = map(median, zip(*[(ask(window), ask(window)) for window in [4096, 2048] * 10], strict=True))
    figure = f"{(changed - kept) * 1e3:+.1f} ms: {changed * 1e3:.0f} ms in all, and {cold * 1e3:.0f} ms uncached"
    yield "A request that changes `num_ctx`", figure


def sampling(args: argparse.Namespace) -> Figures:
    usual = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "repeat_penalty": 1.1, "presence_penalty": 0.1}
    with serve(args.files[SMALL], "-t", 2, *NO_SPECULATION) as server:
        cost = ratio(lambda: decode(server), lambda: decode(server, **usual), 15) - 1
    yield "Decode time with top-k, top-p and penalties, beside greedy", f"{cost:+.1%}"


def contention(args: argparse.Namespace) -> Figures:
    cores = len(os.sched_getaffinity(0))
    with (
        serve(args.files[SMALL], "-t", cores, *NO_SPECULATION) as fitting,
        serve(args.files[SMALL], "-t", 2 * cores, *NO_SPECULATION) as crowded,
    ):

        def with_neighbour() -> float:
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                seconds = decode(fitting)
                neighbour.kill()
            return seconds

        yield (
            "Decode speed with twice as many threads as cores",
            f"{ratio(lambda: decode(crowded), lambda: decode(fitting), 5):.0%}",
        )
        yield (
            f"Decode speed with a busy neighbour on {cores} cores",
            f"{ratio(with_neighbour, lambda: decode(fitting), 5):.0%}",
        )


def memory(args: argparse.Namespace) -> Figures:
    for name in [LARGE, LARGEST]:
        with serve(args.files[name], "-t", 2, *NO_SPECULATION) as server:
            server.complete(tokens(512), 64)
            # Tokens × layers × (K and V) × width × f16.
            peak, file, kv = server.peak_bytes(), args.files[name].stat().st_size, 576 * 24 * 2 * 2048 * 2
        figure = f"{peak / 1e6:.0f} MB: the file's {file / 1e6:.0f}, {kv / 1e6:.0f} of KV and {(peak - file - kv) / 1e6:.0f} more"
        yield f"Peak memory, {name}, 576 tokens", figure


@contextmanager
def ollama(binary: str, file: Path) -> Iterator[Server]:
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {
            "HOME": home,
            "OLLAMA_MODELS": home,
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        with subprocess.Popen(
            [binary, "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            try:
                Path(home, "Modelfile").write_text(f"FROM {file.resolve()}\n")
                while (
                    subprocess.run([binary, "list"], env=env, capture_output=True, check=False).returncode
                    and process.poll() is None
                ):
                    time.sleep(0.2)
                subprocess.run([binary, "create", "model"], cwd=home, env=env, capture_output=True, check=True)
                yield Server(process.pid, port)
            finally:
                process.terminate()


def startup(args: argparse.Namespace) -> Figures:
    ours, theirs = [], []
    with ExitStack() as stack:
        peer = args.ollama and stack.enter_context(ollama(args.ollama, args.files[LARGE]))
        for _ in range(5):
            start = time.perf_counter()
            with serve(args.files[LARGE], "-t", 2, *NO_SPECULATION) as server:
                server.complete("Hi", 1)
                ours.append(time.perf_counter() - start)
            if peer:
                body = {"model": "model", "prompt": "Hi", "raw": True, "stream": False, "keep_alive": 0}
                theirs.append(
                    peer.timed("/api/generate", body | {"options": {"num_predict": 1}})[1]["load_duration"] / 1e9
                )
                while json.dumps(peer.timed("/api/ps")[1]["models"]) != "[]":
                    time.sleep(0.1)
                time.sleep(0.5)
    yield (
        "From launch to the first token",
        f"{median(ours):.2f} s" + (f"; Ollama's load takes {median(theirs):.2f} s" if theirs else ""),
    )


MEASURES = {one.__name__: one for one in [cache, monitoring, pauses, reloads, sampling, contention, memory, startup]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("measures", nargs="*", default=list(MEASURES), help=", ".join(MEASURES))
    parser.add_argument("--ollama", help="a binary to compare start-up with")
    args = parser.parse_args()
    args.files = {name: real_or_random(args.models / name) for name in [SMALL, LARGE, LARGEST]}
    print(f"{processor()}\n\n| Measure | Result |\n|---|---|")
    for name in args.measures:
        for what, figure in MEASURES[name](args):
            print(f"| {what} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
