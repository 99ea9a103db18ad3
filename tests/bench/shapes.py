#!/usr/bin/env python3
"""Make Q4_K_M files of about 1 GB with random weights, and the heads and experts of published models.

tests/bench/shapes.py FOLDER
"""

import json
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from harness import TALLOW
from huggingface_hub import hf_hub_download

WIDE = {"hidden_size": 2048, "intermediate_size": 6144}
# The vocabulary or the layers are cut where the whole model would be larger.
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-1.7B": {"model_type": "qwen3", "vocab_size": 151936, "num_hidden_layers": 28, "head_dim": 128}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, **WIDE},
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "vocab_size": 49152, "num_hidden_layers": 3, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768, "norm_topk_prob": True, **WIDE},
    "Gemma-4-E2B": {"model_type": "gemma4_text", "vocab_size": 49152, "vocab_size_per_layer_input": 49152}
    | {"num_hidden_layers": 25, "num_kv_shared_layers": 15, "hidden_size": 1536, "intermediate_size": 6144}
    | {"num_attention_heads": 8, "num_key_value_heads": 1, "use_double_wide_mlp": True, "sliding_window": 512}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 5, "final_logit_softcapping": 30.0},
    "Qwen3.5-2B": {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 24, "head_dim": 256}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, **WIDE},
}
# Where a block has its 16-bit factors, and values that centre its weights on zero.
FACTORS = {"Q4_K": {0: 8e-5, 2: 6e-4}, "Q6_K": {208: 1.5e-5}, "Q5_0": {0: 2e-3}, "Q8_0": {0: 3e-4}}


def write_zeros(settings: dict[str, Any], folder: Path) -> None:
    """A model whose weights are a hole in its file."""
    config = transformers.AutoConfig.for_model(**settings, tie_word_embeddings=True, eos_token_id=2)
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    del tensors["lm_head.weight"]
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        (folder / name).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))


def randomize(file: Path) -> None:
    random = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(file, "r+").tensors:
        data, kind = tensor.data, tensor.tensor_type
        if kind.name in FACTORS:
            blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
            blocks[:] = np.frombuffer(random.bytes(blocks.size), np.uint8).reshape(blocks.shape)
            for offset, factor in FACTORS[kind.name].items():
                blocks[:, offset : offset + 2] = np.array([factor], np.float16).view(np.uint8)
        elif data.ndim > 1:
            data[:] = random.normal(0, 0.02, data.shape)
        elif not data.any():
            data[:] = 1


if __name__ == "__main__":
    for name, settings in MODELS.items():
        out = Path(sys.argv[1], f"{name}.gguf")
        with tempfile.TemporaryDirectory() as folder:
            write_zeros(settings, Path(folder))
            subprocess.run([TALLOW, "convert", folder, out, "--quant", "q4_k_m"], check=True)
        randomize(out)
