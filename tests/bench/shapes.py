#!/usr/bin/env python3
"""Make GGUF files with random weights, and the shapes of published models. Speed depends on the shapes alone.

tests/bench/shapes.py MODELS [NAME ...]

The benchmarks make these by themselves, for each real file that the folder MODELS lacks. SmolLM2's shapes need
`pip install gguf tokenizers`. The other architectures need torch, transformers and a release build too.
"""

import functools
import json
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import random_tokenizer
from harness import TALLOW


@dataclass
class Llama:
    """The sizes of a llama whose output is tied to its embeddings."""

    layers: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    quant: str


SMOLLM2 = {
    "135M-Q8_0": Llama(layers=30, width=576, inner_width=1536, heads=9, kv_heads=3, quant="Q8_0"),
    "1.7B-Q8_0": Llama(layers=24, width=2048, inner_width=8192, heads=32, kv_heads=32, quant="Q8_0"),
    "1.7B-Q4_K_M": Llama(layers=24, width=2048, inner_width=8192, heads=32, kv_heads=32, quant="Q4_K_M"),
}
WIDE = {"hidden_size": 2048, "intermediate_size": 6144}
# These are files of about 1 GB: gpt-oss in MXFP4 and Q8_0, as it is published, and the others in Q4_K_M.
# The vocabulary or the layers are cut where the whole model would be larger.
ARCHITECTURES: dict[str, dict[str, Any]] = {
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
    # transformers' defaults are the sizes of these two.
    "GLM-4.7-Flash": {"model_type": "glm4_moe_lite", "vocab_size": 49152, "num_hidden_layers": 3},
    "gpt-oss-20b": {"model_type": "gpt_oss", "vocab_size": 49152, "num_hidden_layers": 2, "num_local_experts": 32},
}
ARCHITECTURES["Qwen3.5-2B-MTP"] = ARCHITECTURES["Qwen3.5-2B"] | {"mtp_num_hidden_layers": 1}
# Where a block has its 16-bit factors, and values that centre its weights on zero.
FACTORS = {"Q4_K": {0: 8e-5, 2: 6e-4}, "Q6_K": {208: 1.5e-5}, "Q5_0": {0: 2e-3}, "Q8_0": {0: 3e-4}}
MXFP4_EXPONENT = 127 - 7


def llama_tensors(llama: Llama) -> dict[str, tuple[tuple[int, ...], str]]:
    """Each tensor's shape and format, as llama-quantize chooses it."""
    usual, finer = ("Q4_K", "Q6_K") if llama.quant == "Q4_K_M" else (llama.quant, llama.quant)
    width = llama.width
    kv_width = width // llama.heads * llama.kv_heads
    tensors = {"token_embd": ((random_tokenizer.SIZE, width), finer), "output_norm": ((width,), "F32")}
    eighth = llama.layers // 8
    for layer in range(llama.layers):
        # Q4_K_M spends more bits on the first and last eighth of the layers, and on every third between them.
        has_more_bits = layer < eighth or layer >= 7 * llama.layers // 8 or (layer - eighth) % 3 == 2
        sensitive = finer if has_more_bits else usual
        tensors |= {
            f"blk.{layer}.attn_norm": ((width,), "F32"),
            f"blk.{layer}.attn_q": ((width, width), usual),
            f"blk.{layer}.attn_k": ((kv_width, width), usual),
            f"blk.{layer}.attn_v": ((kv_width, width), sensitive),
            f"blk.{layer}.attn_output": ((width, width), usual),
            f"blk.{layer}.ffn_norm": ((width,), "F32"),
            f"blk.{layer}.ffn_gate": ((llama.inner_width, width), usual),
            f"blk.{layer}.ffn_up": ((llama.inner_width, width), usual),
            f"blk.{layer}.ffn_down": ((width, llama.inner_width), sensitive),
        }
    return tensors


def write_llama(llama: Llama, file: Path) -> None:
    """A GGUF file whose weights are zeros."""
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{llama.quant}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(llama.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(llama.width)
    writer.add_feed_forward_length(llama.inner_width)
    writer.add_head_count(llama.heads)
    writer.add_head_count_kv(llama.kv_heads)
    writer.add_rope_freq_base(100_000)
    writer.add_rope_dimension_count(llama.width // llama.heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(random_tokenizer.SIZE)

    tokens, merges = random_tokenizer.vocabulary()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in random_tokenizer.CONTROLS else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(random_tokenizer.END_OF_TURN)
    writer.add_add_bos_token(False)
    writer.add_chat_template(random_tokenizer.TEMPLATE)

    for name, (shape, format_name) in llama_tensors(llama).items():
        kind = gguf.GGMLQuantizationType[format_name]
        zeros = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
        writer.add_tensor(f"{name}.weight", zeros, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_folder(settings: dict[str, Any], folder: Path) -> None:
    """A transformers folder whose weights are a hole in its file."""
    # They are imported here so that SmolLM2's shapes need neither.
    import torch
    import transformers

    # The peers do not take these two with a tied output.
    is_tied = settings["model_type"] not in ["gpt_oss", "glm4_moe_lite"]
    config = transformers.AutoConfig.for_model(
        **settings, tie_word_embeddings=is_tied, eos_token_id=random_tokenizer.END_OF_TURN
    )
    config.save_pretrained(folder)
    kind = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        tensors = kind.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if settings["model_type"] == "gpt_oss":
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_scales"] = torch.empty(experts, outputs, inputs // 32, dtype=torch.uint8, device="meta")
            tensors[f"{name}_blocks"] = tensors[f"{name}_scales"].unsqueeze(-1).expand(-1, -1, -1, 16)
    if "mtp_num_hidden_layers" in settings:
        # transformers has no head. It is a layer like the last, after a projection of two normed inputs.
        last = f"model.layers.{config.num_hidden_layers - 1}."
        tensors |= {name.replace(last, "mtp.layers.0."): tensor for name, tensor in tensors.items() if last in name}
        for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
            tensors[f"mtp.{norm}.weight"] = tensors["model.norm.weight"]
        tensors["mtp.fc.weight"] = torch.empty(config.hidden_size, 2 * config.hidden_size, device="meta")
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype, size = ("U8", 1) if tensor.dtype == torch.uint8 else ("BF16", 2)
        start, end = end, end + size * tensor.numel()
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    random_tokenizer.build().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": random_tokenizer.TEMPLATE}))


def randomize(file: Path) -> None:
    random = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(file, "r+").tensors:
        data, kind = tensor.data, tensor.tensor_type
        if kind.name in FACTORS:
            blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
            blocks[:] = np.frombuffer(random.bytes(blocks.size), np.uint8).reshape(blocks.shape)
            for offset, factor in FACTORS[kind.name].items():
                blocks[:, offset : offset + 2] = np.array([factor], np.float16).view(np.uint8)
        elif kind.name == "MXFP4":
            blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
            blocks[:] = np.frombuffer(random.bytes(blocks.size), np.uint8).reshape(blocks.shape)
            blocks[:, 0] = MXFP4_EXPONENT
        elif data.ndim > 1:
            data[:] = random.normal(0, 0.02, data.shape)
        elif not data.any():
            data[:] = 1


def write_random(name: str, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # The file gets its name last, so that an interrupted run leaves no zeros to be measured by the next.
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = Path(scratch, file.name)
        if name in SMOLLM2:
            write_llama(SMOLLM2[name], draft)
        else:
            write_folder(ARCHITECTURES[name], Path(scratch))
            quant = "q8_0" if name.startswith("gpt-oss") else "q4_k_m"
            command = [TALLOW, "convert", scratch, str(draft), "--quant", quant]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        randomize(draft)
        draft.rename(file)


@functools.cache
def real_or_random(model: Path) -> Path:
    """`model`, unless it is a missing file whose shapes are known. Then it is a random one, with a notice on stdout."""
    name = model.name.removesuffix(".gguf")
    if model.exists() or name not in SMOLLM2 | ARCHITECTURES:
        return model
    file = model.with_name(f"random-{name}.gguf")
    if not file.exists():
        write_random(name, file)
    print(f"There is no {model}, so {name} has random weights and a made-up vocabulary.", flush=True)
    return file


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for wanted in sys.argv[2:] or SMOLLM2 | ARCHITECTURES:
        if wanted not in SMOLLM2 | ARCHITECTURES:
            sys.exit(f"The shapes of {wanted} are not known. Choose from {', '.join(SMOLLM2 | ARCHITECTURES)}.")
        real_or_random(Path(sys.argv[1], f"{wanted}.gguf"))
