#!/usr/bin/env python3
"""The prefix cache on disk, and mapped weights. It needs Linux.

    cargo build --release
    tests/bench/disk.py MODELS prefix
    tests/bench/disk.py MODELS start
    tests/bench/disk.py MODELS beyond --llama-server PROGRAM --cgroup FOLDER

`beyond` runs a mixture of experts that is twice the memory limit of a cgroup, which it makes inside FOLDER. MODELS is as
for speed.py, and the caches go to a temporary folder in it.
"""

import argparse
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from urllib.request import urlopen

from harness import NO_SPECULATION, TALLOW, Server, llama_server, processor, serve, tokens
from shapes import real_or_random

PROMPT_TOKENS = 4000
ANSWER_TOKENS = 64
FLAGS = ["-t", "2", "-np", "1"]

Samples = dict[str, list[float]]


def evict(*paths: Path) -> None:
    """Drops these files, or those in these folders, from the page cache."""
    os.sync()
    for file in (file for path in paths for file in [path, *path.rglob("*")] if file.is_file()):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def figure(server: Server, file: str, key: str) -> int:
    """A number from one of the process's files in /proc."""
    return int(re.findall(rf"{key}:\s*(\d+)", Path(f"/proc/{server.pid}/{file}").read_text())[0])


def writer_seconds(server: Server) -> float:
    """The processor time of the thread that writes the cache."""
    for thread in Path(f"/proc/{server.pid}/task").iterdir():
        if (thread / "comm").read_text().startswith("tallow-disk-w"):
            return int((thread / "schedstat").read_text().split()[0]) / 1e9
    raise SystemExit("the server has no cache on disk")


def prefix(model: Path, scratch: Path, args: argparse.Namespace) -> Samples:
    samples: Samples = defaultdict(list)
    plain = [*FLAGS, "-c", "4096", *NO_SPECULATION]
    cached = [*plain, "--cache-dir", str(scratch)]
    # The first start hashes the weights, which is no part of writing.
    with serve(model, *cached) as server:
        while not list(scratch.rglob("fingerprints/*")):
            time.sleep(0.1)
    for turn in range(args.rounds):
        prompt = tokens(PROMPT_TOKENS)
        answers = []
        # Neither always runs first.
        for flags in [plain, cached] if turn % 2 else [cached, plain]:
            with serve(model, *flags) as server:
                seconds, answer = server.complete(prompt, 1, n_probs=20)
                samples["Cold, writing the cache (s)" if flags is cached else "Cold (s)"].append(seconds)
                answers.append(answer)
                if flags is cached:
                    while b"\ntallow_disk_cache_backlog 0\n" not in urlopen(f"{server.url}/metrics").read():
                        time.sleep(0.05)
                    samples["Processor time of the writer (s)"].append(writer_seconds(server))
        for name in ["After a restart (s)", "After a restart, from the disk itself (s)"]:
            with serve(model, *cached) as server:
                seconds, answer = server.complete(prompt, 1, n_probs=20)
                samples[name].append(seconds)
                answers.append(answer)
            evict(scratch)
        if any(answer["completion_probabilities"] != answers[0]["completion_probabilities"] for answer in answers):
            raise SystemExit("the answers differ")
    return samples


def start(model: Path, scratch: Path, args: argparse.Namespace) -> Samples:
    samples: Samples = defaultdict(list)
    home = {"TALLOW_HOME": str(scratch)}
    prompt = tokens(1)
    answers = []
    # The first round writes the copy, and does not count.
    for turn in range(args.rounds + 1):
        for flag in ["--no-mmap", "--mmap"]:
            began = time.perf_counter()
            with serve(model, *FLAGS, "-c", 4096, *NO_SPECULATION, flag, environment=home) as server:
                answers.append(server.complete(prompt, 1, n_probs=20)[1]["completion_probabilities"])
                first_token = time.perf_counter() - began
                speed = ANSWER_TOKENS / server.complete(prompt, ANSWER_TOKENS)[0]
                if turn > 0:
                    samples[f"{flag}: from launch to the first token (s)"].append(first_token)
                    samples[f"{flag}: decode (tokens a second)"].append(speed)
                    samples[f"{flag}: private memory (MB)"].append(figure(server, "status", "RssAnon") * 1024 / 1e6)
        os.sync()
    if any(answer != answers[0] for answer in answers):
        raise SystemExit("the answers differ")
    return samples


@contextmanager
def limited(program: str, parent: Path, limit: int, scratch: Path) -> Iterator[str]:
    """A script that runs `program` in a cgroup of its own, of either version, with a limit on its memory."""
    group = parent / f"tallow-bench-{os.getpid()}"
    group.mkdir()
    try:
        setting = next(file for file in [group / "memory.max", group / "memory.limit_in_bytes"] if file.exists())
        setting.write_text(str(limit))
        script = scratch / "limited"
        script.write_text(f'#!/bin/sh\necho $$ >"{group}/cgroup.procs" && exec "{program}" "$@"\n')
        script.chmod(0o700)
        yield str(script)
    finally:
        group.rmdir()


def beyond(model: Path, scratch: Path, args: argparse.Namespace) -> Samples:
    samples: Samples = defaultdict(list)
    home = {"TALLOW_HOME": str(scratch)}
    flags = [*FLAGS, "-c", "512", "-b", "64"]
    limit = model.stat().st_size // 2
    print(f"The file has {2 * limit / 1e6:.0f} MB, and the limit is half of that.")
    # The first start writes the copy, under the limit too.
    with limited(TALLOW, args.cgroup, limit, scratch) as tallow, serve(model, *flags, binary=tallow, environment=home):
        pass
    for _ in range(args.rounds):
        prompt = tokens(32)
        for who, program in [("Tallow", TALLOW), ("llama.cpp", args.llama_server)]:
            evict(model, scratch)
            began = time.perf_counter()
            with limited(program, args.cgroup, limit, scratch) as script:
                # With its repacking, llama.cpp would copy the weights to memory, and be killed.
                peer = llama_server(script, model, *flags, "--no-repack", "--no-warmup", "--cache-ram", "0")
                own = serve(model, *flags, *NO_SPECULATION, binary=script, environment=home)
                with own if who == "Tallow" else peer as server:
                    # Each token is any of the vocabulary, so that the experts vary.
                    sampling = {"temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0}
                    timings = server.complete(prompt, 2 * ANSWER_TOKENS, **sampling)[1]["timings"]
                    samples[f"{who}: from launch to the last token (s)"].append(time.perf_counter() - began)
                    samples[f"{who}: decode (tokens a second)"].append(timings["predicted_per_second"])
                    samples[f"{who}: read from the disk (MB)"].append(figure(server, "io", "read_bytes") / 1e6)
    return samples


def main() -> None:
    benchmarks = {"prefix": prefix, "start": start, "beyond": beyond}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--cgroup", type=Path, metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.benchmark == "beyond" and not (args.llama_server and args.cgroup):
        parser.error("beyond needs --llama-server and --cgroup")
    model = real_or_random(args.models / ("Qwen3-30B-A3B.gguf" if args.benchmark == "beyond" else "1.7B-Q4_K_M.gguf"))
    with tempfile.TemporaryDirectory(dir=args.models) as scratch:
        samples = benchmarks[args.benchmark](model, Path(scratch), args)
    print(f"{processor()}, medians of {args.rounds}\n\n| Measure | Median | Least | Most |\n|---|---|---|---|")
    for name, values in samples.items():
        print(f"| {name} | {median(values):.3f} | {min(values):.3f} | {max(values):.3f} |")


if __name__ == "__main__":
    main()
