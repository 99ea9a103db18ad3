#!/usr/bin/env python3
"""Write the recipes of two tiny models whose safetensors are quantized, with the logprobs of transformers.

    pip install torch transformers accelerate
    tests/oracles/quantized_models.py

Their codes are random bytes, which transformers dequantizes as it loads them.
"""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from tiny_models import OUT, find_case, stored_weights

FP8_BLOCK = [16, 32]
FP8_MATRICES = ("_proj.weight", "_proj_with_mqa.weight")


def with_fp8(recipe: dict[str, Any]) -> dict[str, Any]:
    """Each projection has a scale for each block, as in DeepSeek's files."""
    for name, shape in list(recipe["shapes"].items()):
        if name.endswith(FP8_MATRICES):
            blocks = [math.ceil(size / block) for size, block in zip(shape, FP8_BLOCK, strict=True)]
            recipe["shapes"][f"{name}_scale_inv"] = blocks
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": FP8_BLOCK}
    recipe["config"]["quantization_config"] = settings
    # Without its exponent's highest bit, a code is less than 2, and is never NaN.
    codes = [{"ending": ending, "random_bits": 0xBF, "set_bits": 0, "is_fp8": True} for ending in FP8_MATRICES]
    return recipe | {"codes": codes, "changes": [("_scale_inv", 1 / 16, 0.25)]}


def with_mxfp4(recipe: dict[str, Any]) -> dict[str, Any]:
    """The experts have a row for each output, in blocks of 32 values, as in gpt-oss's files."""
    for name in [name for name in recipe["shapes"] if name.endswith("_proj")]:
        experts, inputs, outputs = recipe["shapes"].pop(name)
        recipe["shapes"][f"{name}_blocks"] = [experts, outputs, inputs // 32, 16]
        recipe["shapes"][f"{name}_scales"] = [experts, outputs, inputs // 32]
    recipe["config"]["quantization_config"] = {"quant_method": "mxfp4"}
    codes = [
        {"ending": "_blocks", "random_bits": 0xFF, "set_bits": 0, "is_fp8": False},
        {"ending": "gate_up_proj_scales", "random_bits": 1, "set_bits": 124, "is_fp8": False},
        {"ending": "down_proj_scales", "random_bits": 1, "set_bits": 118, "is_fp8": False},
    ]
    return recipe | {"codes": codes}


def main() -> None:
    for name, source, quantize in [("deepseek3-fp8", "deepseek3", with_fp8), ("gpt-oss-mxfp4", "gpt-oss", with_mxfp4)]:
        recipe = quantize(json.loads((OUT / f"{source}.json").read_text()))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(recipe["config"]))
            safetensors.torch.save_file(stored_weights(recipe), Path(folder, "model.safetensors"), {"format": "pt"})
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager"
            )
            recipe["case"] = find_case(model.float().eval())
        (OUT / f"{name}.json").write_text(json.dumps(recipe) + "\n")


if __name__ == "__main__":
    main()
