#!/usr/bin/env python3
"""Have transformers run each kind of RoPE in each kind of attention, and write tests/fixtures/tiny/rope-kinds.json.

    pip install torch transformers
    tests/oracles/rope_kinds.py

Each case is one of the models of tiny_models.py, with the same weights and other `rope_parameters`.
"""

import json
from typing import Any

from tiny_models import LLAMA3_ROPE, MODELS, OUT, make_recipe

# One model for each kind of attention that rotates. Kimi-Linear's latent attention does not.
ATTENTION_KINDS = {
    "llama3": "neighbours turn together",
    "mistral": "every layer slides",
    "qwen2-sliding": "sliding and full layers share a RoPE",
    "qwen3": "heads have norms",
    "gemma3": "sliding and full layers each have a RoPE",
    "gemma4": "layers share keys, and the two kinds differ in width",
    "qwen35": "a quarter of each gated head turns",
    "qwen3-next": "the same, with experts",
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
ROPE_KINDS: dict[str, dict[str, Any]] = {
    "default": {"rope_type": "default", "rope_theta": 500.0},
    "linear": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
    "llama3": LLAMA3_ROPE,
    "proportional": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    "yarn": YARN,
    "yarn with its own gain": YARN | {"attention_factor": 0.8, "beta_fast": 8.0, "truncate": False},
}


def make_case(model: str, kind: str) -> dict[str, Any]:
    model_type, settings = MODELS[model]
    rope: dict[str, Any] = dict(ROPE_KINDS[kind])
    if model.startswith("gemma"):
        # transformers overlooks this setting where each kind of layer has a section of its own.
        rope.pop("truncate", None)
        rope = {"full_attention": rope, "sliding_attention": rope | {"rope_theta": 200.0}}
    settings = {key: value for key, value in settings.items() if key != "rope_scaling"}
    recipe = make_recipe(model_type, settings | {"rope_parameters": rope}, stride=33, steps=3)
    return {
        "model": model,
        "kind": kind,
        "rope_parameters": recipe["config"]["rope_parameters"],
        "case": recipe["case"],
    }


if __name__ == "__main__":
    cases = [json.dumps(make_case(model, kind)) for model in ATTENTION_KINDS for kind in ROPE_KINDS]
    (OUT / "rope-kinds.json").write_text("[\n" + ",\n".join(cases) + "\n]\n")
