#!/usr/bin/env python3
"""Tallow against a llama.cpp-like peer and stock candle-transformers, on the same files, in alternating runs.

    cargo build --release
    tests/bench/speed.py MODELS --llama-bench PATH --llama-batched-bench PATH [--candle] [--chart FILE.svg]

MODELS is a folder with SmolLM2 as 1.7B-Q4_K_M.gguf, 1.7B-Q8_0.gguf and 135M-Q8_0.gguf. For each that it lacks,
shapes.py makes a file with random weights there.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from harness import ROOT, TALLOW, processor, serve, tokens
from shapes import real_or_random


@dataclass
class Row:
    work: str
    model: str
    prompt: int = 0
    generated: int = 0
    streams: int = 1
    samples: dict[str, list[float]] = field(default_factory=dict)

    def note(self, who: str, speed: float) -> None:
        self.samples.setdefault(who, []).append(speed)

    def speed(self, who: str) -> float:
        """The median under the settings that suit `who` best."""
        return max((median(speeds) for name, speeds in self.samples.items() if name.startswith(who)), default=0)


ROWS = [
    Row("Prefill, 512 tokens", "1.7B-Q4_K_M", prompt=512),
    Row("Prefill, 512 tokens", "1.7B-Q8_0", prompt=512),
    Row("Decode, 64 tokens", "1.7B-Q4_K_M", generated=64),
    Row("Decode, 64 tokens", "1.7B-Q8_0", generated=64),
    Row("Decode, 8 streams", "1.7B-Q4_K_M", prompt=16, generated=64, streams=8),
    Row("Decode, 64 tokens", "135M-Q8_0", generated=64),
    Row("Prefill, 4,096 tokens", "135M-Q8_0", prompt=4096),
    Row("Decode after 4,096 tokens", "135M-Q8_0", prompt=4096, generated=64),
]
ARCHITECTURES = [
    row
    for model in ["Qwen3-1.7B", "Qwen3-30B-A3B", "Gemma-4-E2B", "Qwen3.5-2B"]
    for row in [Row("Prefill, 512 tokens", model, prompt=512), Row("Decode, 64 tokens", model, generated=64)]
]


def output(*command: object, **variables: str) -> str:
    """Runs it elsewhere, since the peer leaves a log where it runs."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | variables,
        cwd=tempfile.gettempdir(),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def tallow(row: Row, file: Path, threads: int, binary: str = TALLOW) -> float:
    """By the client's clock, through /completion. For decode, the prompt is cached, and its last token is a step."""
    with serve(file, "-t", threads, "-c", 4352, "-np", row.streams, binary=binary) as server:
        server.complete(tokens(32), 4)
        if not row.generated:
            return row.prompt / server.complete(tokens(row.prompt), 1)[0]
        prompts = [tokens(max(row.prompt, 1)) for _ in range(row.streams)]
        server.complete(prompts, 1)
        return row.streams * row.generated / server.complete(prompts, row.generated)[0]


def peer(row: Row, file: Path, args: argparse.Namespace, repack: bool) -> float:
    common = ["-m", file, "-t", args.threads]
    tuned = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    if row.streams > 1:
        flags = ["-npp", row.prompt, "-ntg", row.generated, "-npl", row.streams, "-c", 1024, "--no-mmap"]
        text = output(args.llama_batched_bench, *common, *flags, *["-rtr"] * repack, **tuned)
        return float(re.findall(rf"^\|\s*{row.prompt} \|.*", text, re.MULTILINE)[0].split("|")[8])
    flags = ["-p", row.prompt, "-n", row.generated]
    if row.prompt and row.generated:
        flags = [*flags[:1], 0, "-n", 0, "-gp", f"{row.prompt},{row.generated}"]
        if not args.can_repack:
            flags = ["-p", 0, "-n", row.generated, "-d", row.prompt]
    flags += ["-mmp", 0, "-r", 1, "-o", "json", *["-rtr", 1] * repack]
    return float(re.findall(r'"avg_ts": ([\d.]+)', output(args.llama_bench, *common, *flags, **tuned))[0])


def build_candle() -> Path:
    manifest, target = ROOT / "tests/bench/candle/Cargo.toml", ROOT / "target/candle-baseline"
    flags = ["--release", "--manifest-path", manifest, "--target-dir", target]
    output("cargo", "build", *flags, RUSTFLAGS="-C target-cpu=native")
    return target / "release/candle-baseline"


def candle(row: Row, file: Path, threads: int, binary: Path) -> float:
    variables = {"RAYON_NUM_THREADS": str(threads), "CANDLE_NUM_THREADS": str(threads)}
    speeds = output(binary, file, max(row.prompt, 1), row.generated, **variables).split()
    return float(speeds[row.generated > 0])


def ceiling(row: Row, file: Path, threads: int) -> float:
    lengths = ["-p", 0, "-n", row.generated, "-d", row.prompt] if row.generated else ["-p", row.prompt, "-n", 0]
    text = output(TALLOW, "bench", file, *lengths, "--streams", row.streams, "-t", threads, "-r", 1, "--json")
    return float(json.JSONDecoder().raw_decode(text)[0][0]["results"][0]["ceiling_tokens_per_second"])


def chart(rows: list[Row]) -> str:
    """A bar for each row's ratio to the peer."""
    ratios = [row.speed("tallow") / row.speed("peer") for row in rows]
    unit, height = 380 / max(*ratios, 2), 30 * len(rows) + 30
    parts = [f'<rect width="720" height="{height}" fill="white"/>']
    for index, (row, ratio) in enumerate(zip(rows, ratios, strict=True)):
        y = 8 + 30 * index
        parts += [
            f'<text x="270" y="{y + 15}" text-anchor="end">{row.work}, {row.model}</text>',
            f'<rect x="280" y="{y}" width="{unit * ratio:.0f}" height="20" fill="#1f77b4"/>',
            f'<text x="286" y="{y + 15}" fill="white">{ratio:.2f}×</text>',
        ]
    parts += [
        f'<path d="M{280 + unit:.0f} 0V{height - 22}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{280 + unit:.0f}" y="{height - 8}" text-anchor="middle">the peer</text>',
    ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--llama-bench", type=os.path.abspath, required=True)
    parser.add_argument("--llama-batched-bench", type=os.path.abspath, required=True)
    parser.add_argument("--candle", action="store_true", help="build and run stock candle-transformers, once a row")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(ROWS)), help="indices, from 0")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--architectures", action="store_true", help="run the other architectures of shapes.py instead")
    args = parser.parse_args()
    usage = subprocess.run([args.llama_bench, "--help"], capture_output=True, text=True, check=False).stdout
    args.can_repack = "-rtr" in usage
    binary = build_candle() if args.candle else None

    rows = [(ARCHITECTURES if args.architectures else ROWS)[index] for index in args.rows]
    files = {row.model: real_or_random(args.models.resolve() / f"{row.model}.gguf") for row in rows}
    print(f"{processor()}, {args.threads} threads, tokens a second, medians of {args.rounds}\n")
    print("| Work | Model | Tallow | Peer | Ratio | Candle | Share of ceiling |\n" + "|---" * 7 + "|")
    for row in rows:
        file = files[row.model]
        for _ in range(args.rounds):
            row.note("peer", peer(row, file, args, repack=False))
            row.note("tallow", tallow(row, file, args.threads))
            if args.can_repack:
                row.note("peer, repacked", peer(row, file, args, repack=True))
        # Its model has one stream, and a window of 4,096.
        if binary and row.streams == 1 and row.prompt + row.generated <= 4096:
            row.note("candle", candle(row, file, args.threads, binary))
        ours, theirs, stock = row.speed("tallow"), row.speed("peer"), row.speed("candle")
        figures = [
            f"{ours:.1f}",
            f"{theirs:.1f}",
            f"{ours / theirs:.2f}×",
            f"{stock:.1f}" * (stock > 0),
        ]
        share = f"{ours / ceiling(row, file, args.threads):.0%}"
        print("| " + " | ".join([row.work, row.model, *figures, share]) + " |", flush=True)
    if args.chart:
        args.chart.write_text(chart(rows))


if __name__ == "__main__":
    main()
