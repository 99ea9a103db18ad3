#!/usr/bin/env python3
"""Tallow against its peers, on the same files, in alternating runs.

    cargo build --release
    tests/bench/speed.py MODELS [--llama-cpp BIN] [--ik-llama-cpp BIN] [--openvino] [--candle] [--chart FILE.svg]

Each BIN is a folder with llama-bench and llama-batched-bench. The ratio is to the fastest peer on each row.

MODELS is a folder with SmolLM2 as 1.7B-Q4_K_M.gguf, 1.7B-Q8_0.gguf and 135M-Q8_0.gguf. For each that it lacks,
shapes.py makes a file with random weights there.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

from harness import NO_SPECULATION, ROOT, TALLOW, processor, serve, tokens
from shapes import real_or_random

PEERS = ["llama.cpp", "ik_llama.cpp", "OpenVINO", "Candle"]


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

    def ratio(self) -> float:
        """Tallow's speed as a share of the fastest peer's."""
        return self.speed("Tallow") / max(self.speed(peer) for peer in PEERS)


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
    for model in ["Qwen3-1.7B", "Qwen3-30B-A3B", "Gemma-4-E2B", "Qwen3.5-2B", "gpt-oss-20b", "GLM-4.7-Flash"]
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
    with serve(file, "-t", threads, "-c", 4352, "-np", row.streams, *NO_SPECULATION, binary=binary) as server:
        server.complete(tokens(32), 4)
        if not row.generated:
            return row.prompt / server.complete(tokens(row.prompt), 1)[0]
        prompts = [tokens(max(row.prompt, 1)) for _ in range(row.streams)]
        server.complete(prompts, 1)
        return row.streams * row.generated / server.complete(prompts, row.generated)[0]


def llama_cpp(row: Row, file: Path, threads: int, folder: Path, is_ik: bool, repack: bool = False) -> float:
    """It gets huge pages, and maps no file."""
    common = ["-m", file, "-t", threads]
    tuned = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    if row.streams > 1:
        flags = ["-npp", row.prompt, "-ntg", row.generated, "-npl", row.streams, "-c", 1024]
        flags += ["--no-mmap", *["-rtr"] * repack] if is_ik else ["-lm", "none"]
        text = output(folder / "llama-batched-bench", *common, *flags, **tuned)
        return float(re.findall(rf"^\|\s*{row.prompt} \|.*", text, re.MULTILINE)[0].split("|")[8])
    if not (row.prompt and row.generated):
        flags = ["-p", row.prompt, "-n", row.generated]
    elif is_ik:
        flags = ["-p", 0, "-n", 0, "-gp", f"{row.prompt},{row.generated}"]
    else:
        flags = ["-p", 0, "-n", row.generated, "-d", row.prompt]
    flags += ["-mmp", 0, "-rtr", int(repack)] if is_ik else ["-lm", "none"]
    text = output(folder / "llama-bench", *common, *flags, "-r", 1, "-o", "json", **tuned)
    return float(re.findall(r'"avg_ts": ([\d.]+)', text)[0])


@contextmanager
def openvino(row: Row, file: Path, threads: int) -> Iterator[Callable[[], float]]:
    """Gives a function that times the row once."""
    command = [sys.executable, str(ROOT / "tests/bench/openvino_peer.py"), str(file), str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run() -> float:
            assert process.stdin and process.stdout
            print(row.prompt, row.generated, file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith("speed "):
                    return float(line.split()[1])
            raise SystemExit(f"OpenVINO cannot run {file}")

        # The first run compiles kernels for the row's shapes.
        run()
        yield run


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
    ratios = [row.ratio() for row in rows]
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
        f'<text x="{280 + unit:.0f}" y="{height - 8}" text-anchor="middle">the fastest peer</text>',
    ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def measure(row: Row, file: Path, args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        runs: dict[str, Callable[[], float]] = {"Tallow": partial(tallow, row, file, args.threads)}
        if args.llama_cpp:
            runs["llama.cpp"] = partial(llama_cpp, row, file, args.threads, args.llama_cpp.resolve(), is_ik=False)
        if args.ik_llama_cpp:
            ik = partial(llama_cpp, row, file, args.threads, args.ik_llama_cpp.resolve(), is_ik=True)
            runs["ik_llama.cpp"] = ik
            runs["ik_llama.cpp, repacked"] = partial(ik, repack=True)
        if args.openvino and row.streams == 1:
            runs["OpenVINO"] = stack.enter_context(openvino(row, file, args.threads))
        for _ in range(args.rounds):
            for who, run in runs.items():
                row.note(who, run())
    # Its model has one stream, and a window of 4,096.
    if args.candle and row.streams == 1 and row.prompt + row.generated <= 4096:
        row.note("Candle", candle(row, file, args.threads, build_candle()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN")
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="BIN")
    parser.add_argument("--openvino", action="store_true", help="run OpenVINO GenAI, on the rows of one stream")
    parser.add_argument("--candle", action="store_true", help="build and run stock candle-transformers, once a row")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(ROWS)), help="indices, from 0")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--architectures", action="store_true", help="run the other architectures of shapes.py instead")
    args = parser.parse_args()
    if not (args.llama_cpp or args.ik_llama_cpp):
        parser.error("give --llama-cpp or --ik-llama-cpp, since only those run every row")

    rows = [(ARCHITECTURES if args.architectures else ROWS)[index] for index in args.rows]
    files = {row.model: real_or_random(args.models.resolve() / f"{row.model}.gguf") for row in rows}
    chosen = [args.llama_cpp, args.ik_llama_cpp, args.openvino, args.candle]
    runners = ["Tallow", *(peer for peer, is_chosen in zip(PEERS, chosen, strict=True) if is_chosen)]
    columns = ["Work", "Model", *runners, "Ratio", "Share of ceiling"]
    print(f"{processor()}, {args.threads} threads, tokens a second, medians of {args.rounds}\n")
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for row in rows:
        file = files[row.model]
        measure(row, file, args)
        speeds = [f"{row.speed(who):.1f}" if row.speed(who) else "" for who in runners]
        share = row.speed("Tallow") / ceiling(row, file, args.threads)
        print(
            "| " + " | ".join([row.work, row.model, *speeds, f"{row.ratio():.2f}×", f"{share:.0%}"]) + " |", flush=True
        )
    if args.chart:
        args.chart.write_text(chart(rows))


if __name__ == "__main__":
    main()
