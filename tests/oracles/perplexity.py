#!/usr/bin/env python3
"""Check that Tallow's perplexity is within 1% of llama-perplexity's on each GGUF file.

tests/oracles/perplexity.py TALLOW LLAMA_PERPLEXITY MODEL.gguf...
"""

import re
import subprocess
import sys
from pathlib import Path

TEXT = Path(__file__).parents[2] / "LICENSE-APACHE"
WINDOW = 256
TOLERANCE = 0.01


def run(*command: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([*command, "-f", str(TEXT), "-c", str(WINDOW)], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done


def agrees(tallow: str, llama: str, model: str) -> bool:
    ours = float(run(tallow, "perplexity", model).stdout.split()[-1])
    done = run(llama, "-m", model, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup")
    (estimate,) = re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    off = ours / float(estimate) - 1
    print(f"{Path(model).name}: {ours:.4f}, llama-perplexity {estimate} ({off:+.2%})", flush=True)
    return abs(off) <= TOLERANCE


def main(tallow: str, llama: str, *models: str) -> None:
    failed = [model for model in models if not agrees(tallow, llama, model)]
    if failed:
        sys.exit(f"more than {TOLERANCE:.0%} apart: {', '.join(failed)}")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
