#!/usr/bin/env python3
"""Write transformers' top-5 logprobs of SmolLM2-135M-Instruct, in f32, to tests/fixtures/smollm2-135m.json.

pip install torch transformers
tests/oracles/logprobs.py [MODEL]
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).parents[2]


def top_five(logits: torch.Tensor) -> list[tuple[int, float]]:
    top = logits.double().log_softmax(-1).topk(5)
    return [(token, round(value, 5)) for token, value in zip(top.indices.tolist(), top.values.tolist(), strict=True)]


@torch.no_grad()
def continuation(model: Any, prompt: list[int], stride: int, steps: int) -> dict[str, Any]:
    """The top five in the place of every `stride`-th prompt token, and of `steps` greedy tokens after it."""
    logits = model(torch.tensor([prompt])).logits[0]
    scored = [(index, top_five(logits[index - 1])) for index in range(1, len(prompt), stride)]
    generated = [top_five(logits[-1])]
    while len(generated) < steps:
        tokens = prompt + [top[0][0] for top in generated]
        generated.append(top_five(model(torch.tensor([tokens]), logits_to_keep=1).logits[0, -1]))
    return {"prompt": prompt, "scored": scored, "generated": generated}


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompts = [
        (tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False), 4),
        ("def fibonacci(n: int) -> int:\n    if n < 2:\n        return n\n    return", 2),
        ((ROOT / "LICENSE-APACHE").read_text(), 50),
    ]
    cases = [continuation(model, tokenizer.encode(text)[:1500], stride, steps=4) for text, stride in prompts]
    assert len(cases[-1]["prompt"]) == 1500
    assert all(top[0][1] - top[1][1] > 0.05 for case in cases for top in case["generated"]), "a pick is a near tie"
    (ROOT / "tests" / "fixtures" / "smollm2-135m.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
