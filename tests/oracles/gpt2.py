#!/usr/bin/env python3
"""Write transformers' top-5 logprobs of GPT-2, in f32, to tests/fixtures/gpt2.json.

pip install torch transformers
tests/oracles/gpt2.py
"""

import json
from typing import Any

import torch
import transformers
from logprobs import ROOT, continuation

NAME = "openai-community/gpt2"
STEPS = 8


def main() -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    prompts = [
        ("The tide", 1),
        ("One, two, three, four, five,", 2),
        # With its continuation, this one reaches the last learned position.
        ((ROOT / "LICENSE-APACHE").read_text(), 50),
    ]
    cases = []
    for text, stride in prompts:
        prompt = tokenizer.encode(" ".join(text.split()))[: model.config.n_positions - STEPS]
        case = continuation(model, prompt, stride, STEPS)
        assert all(top[0][1] - top[1][1] > 0.02 for top in case["generated"]), "a pick is a near tie"
        cases.append(case | {"answer": tokenizer.decode([top[0][0] for top in case["generated"]])})
    (ROOT / "tests" / "fixtures" / "gpt2.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main()
