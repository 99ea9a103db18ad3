#!/usr/bin/env python3
"""Estimate the cycles of ARM's prefill loops with llvm-mca, since emulation says nothing of speed.

    .ci/cross arm
    tests/bench/arm_loops.py target/cross/aarch64-unknown-linux-gnu/cross/tallow

A loop's bound is the throughput of its dot products and scaling alone. It needs Debian's llvm-19.
"""

import argparse
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from statistics import mean

LLVM_VERSION = 19
ITERATIONS = 300
# The processors that take each kernel.
PROCESSORS = {"sdot": ["neoverse-n1", "neoverse-v2"], "smmla": ["neoverse-v2"]}
SCALING = {"scvtf", "fmul", "fmla"}
# Only the loops of decode unpack codes.
UNPACKING = {"and", "eor", "ushr", "tbl"}
# One group of a whole tile has this many dot products in both kernels.
DOTS = 64


def llvm(tool: str, *flags: str, text: str = "") -> str:
    command = [f"llvm-{tool}-{LLVM_VERSION}", *flags]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def mnemonic(line: str) -> str:
    return line.split()[0]


def loops(binary: str) -> Iterator[list[str]]:
    """Each run of instructions that ends in a branch to its own start, without that branch."""
    listing = llvm("objdump", "--disassemble", "--no-show-raw-insn", "--mattr=+dotprod,+i8mm", binary)
    addresses: dict[int, int] = {}
    lines: list[str] = []
    for address, line in re.findall(r"^ +([0-9a-f]+):\s+([^/\n]+)", listing, re.MULTILINE):
        addresses[int(address, 16)] = len(lines)
        branch = re.match(r"(?:b\.\w+|cbn?z)\s.*?0x([0-9a-f]+)", line)
        if branch and int(branch[1], 16) in addresses:
            yield lines[addresses[int(branch[1], 16)] :]
        lines.append(line)


def formats(loop: list[str]) -> str | None:
    """Which formats a loop is for, if it is one of the two. Neither starts its sums from a seed."""
    counts = Counter(map(mnemonic, loop))
    dot = "smmla" if counts["smmla"] else "sdot"
    outputs = {"sdot": 8, "smmla": 16}[dot]
    # An outer loop also stores the tile's outputs.
    stores_outputs = any(re.match(r"st\w+\s.*\[x(?!29)", line) for line in loop)
    if (
        stores_outputs
        or counts[dot] != DOTS
        or counts["scvtf"] != outputs
        or counts["movi"] != outputs
        or UNPACKING & set(counts)
    ):
        return None
    return {outputs: "Q8_0", 2 * outputs: "Q4_K"}.get(counts["fmla"])


def simulate(lines: list[str], processor: str) -> str:
    # A bounds check branches to an address, which the assembler would not take.
    text = re.sub(r"0x[0-9a-f]+ <.*", ".", "\n".join(lines))
    return llvm("mca", "-mtriple=aarch64", f"-mcpu={processor}", f"-iterations={ITERATIONS}", text=text)


def cycles_of(loop: list[str], processor: str) -> float:
    return int(re.findall(r"Total Cycles:\s+(\d+)", simulate(loop, processor))[0]) / ITERATIONS


def bound_of(arithmetic: list[str], processor: str) -> float:
    """The cycles that these would take if they kept every vector pipe busy."""
    table = simulate(arithmetic, processor).partition("Resource pressure per iteration:\n")[2]
    return mean(float(busy) for busy in table.splitlines()[1].split() if busy != "-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    rows = set()
    for loop in loops(parser.parse_args().binary):
        if not (name := formats(loop)):
            continue
        dot = "smmla" if "smmla" in map(mnemonic, loop) else "sdot"
        arithmetic = [line for line in loop if mnemonic(line) in SCALING | {dot}]
        spills = sum(mnemonic(line).startswith("st") for line in loop)
        for processor in PROCESSORS[dot]:
            cycles = cycles_of(loop, processor)
            bound = bound_of(arithmetic, processor)
            rows.add(
                f"| {processor} | `{dot}` | {name} | {cycles:.1f} | {bound:.1f} | {bound / cycles:.0%} | {spills} |"
            )
    if not rows:
        raise SystemExit("The binary has no such loop. Is it an optimized build for ARM?")
    print("| Processor | Instruction | Format | Cycles | Bound | Share | Spills |\n" + "|---" * 7 + "|")
    print("\n".join(sorted(rows)))


if __name__ == "__main__":
    main()
