"""Work out which tests cannot run and which did not, from what .ci/run leaves in its folder.

python .ci/not_run.py skips WORK    Prints the names of the ignored tests that need something which is missing.
python .ci/not_run.py report WORK   Prints each test that did not run, and why.

No test is named here. Every ignored test runs unless its reason mentions an entry of missing.tsv.
"""

import re
import sys
from pathlib import Path
from xml.etree import ElementTree


def missing(work: Path) -> dict[str, str]:
    """Each thing that could not be had, and why."""
    rows = (line.split("\t") for line in (work / "missing.tsv").read_text().splitlines())
    return {need: cause for need, cause in rows}


def ignored(work: Path) -> dict[str, str]:
    """Each test that the plain `cargo test` left out, and the reason in its attribute."""
    log = (work / "tests.log").read_text()
    tests = re.findall(r"^test (.+) \.\.\. ignored(?:, (.*))?$", log, re.MULTILINE)
    totals = re.findall(r"^test result: .* (\d+) ignored;", log, re.MULTILINE)
    if not totals or len(tests) != sum(map(int, totals)):
        sys.exit(f"{work / 'tests.log'} names {len(tests)} ignored tests, but its totals are {totals}.")
    return {name: reason or "is ignored, with no reason given" for name, reason in tests}


def print_skips(work: Path) -> None:
    needs = missing(work)
    for name, reason in ignored(work).items():
        if any(need in reason for need in needs):
            print(name)


def print_report(work: Path) -> None:
    passed = re.findall(r"^test (.+) \.\.\. ok$", (work / "ignored.log").read_text(), re.MULTILINE)
    not_run = {name: reason for name, reason in ignored(work).items() if name not in passed}
    for case in ElementTree.parse(work / "clients.xml").iter("testcase"):
        for skipped in case.iter("skipped"):
            not_run[f"{case.get('classname')}::{case.get('name')}"] = skipped.get("message", "")
    not_run[".ci/cuda"] = "takes ten minutes to build Candle's kernels, so only Tallow's own were compiled"
    not_run["tests/oracles/vocabularies.py"] = "needs llama.cpp's source and PyTorch"
    not_run["tests/gpu.sh"] = "needs a GPU, so the CUDA kernels ran only on the emulator"
    not_run[".github/workflows/build.yml"] = "needs GitHub's runners, so macOS and Windows were only linted"

    print("Not run:")
    for name, reason in not_run.items():
        print(f"  {name}\n      {reason}")
    if needs := missing(work):
        print("Missing:")
        for need, cause in needs.items():
            print(f"  {need}\n      {cause}")


if __name__ == "__main__":
    command, folder = sys.argv[1:]
    {"skips": print_skips, "report": print_report}[command](Path(folder))
