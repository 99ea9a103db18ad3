#!/usr/bin/env python3
"""Check that llama-server gives transformers' logprobs on the tiny models as `tallow convert` wrote them.

TALLOW_TEST_CONVERTED=FOLDER cargo test --release --test e2e each_converted_model
tests/oracles/converted.py LLAMA_SERVER FOLDER
"""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from harness import llama_server

FIXTURES = Path(__file__).parents[1] / "fixtures" / "tiny"
# llama.cpp ignores a llama's sliding window, and rounds the ends of gpt-oss's YaRN blend. So those are not here.
NAMES = ["llama3", "llama-biased", "qwen2-48", "qwen3", "qwen3-moe", "gemma3"]
NAMES += ["gemma4", "gemma4-moe", "qwen35", "qwen35-moe", "qwen3-next", "kimi", "gpt2"]
NAMES += ["ministral3", "gemma4-unified", "deepseek3", "glm-flash", "phi4"]


def distance(binary: str, file: Path) -> float:
    case = json.loads((FIXTURES / f"{file.stem}.json").read_text())["case"]
    flags = "-c 256 -np 1 -t 1 -fa off -ctk f32 -ctv f32"
    with llama_server(binary, file, *flags.split()) as server:
        # A token that is part of a character has no logprobs of its own there, so each place is asked for alone.
        prompt, worst = case["prompt"], 0.0
        for index, expected in case["scored"]:
            answer = server.complete(prompt[:index], 1, n_probs=20, ignore_eos=False, logit_bias=[[3, 99]])[1]
            top = {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}
            worst = max(worst, *(abs(top.get(token, -99) - logprob) for token, logprob in expected))
        return worst


def main(binary: str, folder: str) -> None:
    distances = {name: distance(binary, Path(folder, f"{name}.gguf")) for name in NAMES}
    print(distances)
    if not all(value < 0.005 for value in distances.values()):
        raise SystemExit("llama-server reads another model from one of the files")


if __name__ == "__main__":
    main(*sys.argv[1:])
