#!/usr/bin/env python3
"""Time OpenVINO GenAI on a GGUF file, for speed.py. It needs `pip install openvino-genai`.

It reads one request from each line of its input, `PROMPT_TOKENS GENERATED_TOKENS`, and prints its tokens a second: of
decode if any are generated, and else of prefill. It stays loaded between them, because a load takes long.
"""

import argparse
import sys

import numpy as np
import openvino
import openvino_genai
from harness import tokens


def speed(pipeline: openvino_genai.LLMPipeline, prompt: int, generated: int) -> float:
    ids = openvino.Tensor(np.array([tokens(max(prompt, 1))], np.int64))
    metrics = pipeline.generate(ids, max_new_tokens=generated + 1, ignore_eos=True, do_sample=False).perf_metrics
    return 1000 / metrics.get_tpot().mean if generated else 1000 * prompt / metrics.get_ttft().mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("threads", type=int)
    args = parser.parse_args()
    pipeline = openvino_genai.LLMPipeline(args.file, "CPU", INFERENCE_NUM_THREADS=args.threads)
    for line in sys.stdin:
        prompt, generated = map(int, line.split())
        print(f"speed {speed(pipeline, prompt, generated)}", flush=True)


if __name__ == "__main__":
    main()
