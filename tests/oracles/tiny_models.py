#!/usr/bin/env python3
"""Have transformers run tiny random models, and write their recipes and logprobs to tests/fixtures/tiny.

    pip install torch transformers
    tests/oracles/tiny_models.py [NAME…]

No weight is stored: each is a function of its tensor's name and its index, which tests/src/fixtures.rs computes too.
"""

import hashlib
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from logprobs import continuation

OUT = Path(__file__).parent.parent / "fixtures" / "tiny"
VOCABULARY = 320
PROMPT_TOKENS = 100

COMMON: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# GPT-2 has its own names for its settings, and a row of weights for each position.
GPT2: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# An original window of 64 puts pairs in each of the scaling's three bands.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 32.0, "original_max_position_embeddings": 256}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 24,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": VOCABULARY,
}
HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
# Heads of 32 with this rotary factor have 12 pairs. A prompt is longer than the original window.
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 8 for pair in range(12)],
    "long_factor": [1.5 + pair for pair in range(12)],
}
# By a model type's start: the end of a tensor's name, and a factor and an offset for its values. The first match counts.
# A state must outlast a few tokens, and unscaled attention must not amplify the rounding of keys.
SLOW_DECAY = ("A_log", 1, -4)
FROM_ONE: list[tuple[str, float, float]] = [SLOW_DECAY, ("linear_attn.norm.weight", 1, 0), ("norm.weight", 1, -1)]
CHANGES: dict[str, list[tuple[str, float, float]]] = {
    "gemma4": [("q_norm.weight", 0.125, 0), ("router.scale", 8, 0)],
    "qwen3_5": FROM_ONE,
    "qwen3_next": FROM_ONE,
    "kimi": [SLOW_DECAY],
    # Some gates must reach the clamp, and a sink must outweigh a few keys.
    "gpt_oss": [("gate_up_proj", 4, 0), ("down_proj", 1 / 16, 0), ("sinks", 3, 0)],
    "deepseek": [],
    "glm4": [],
}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen2-48": (
        "qwen2",
        {"num_hidden_layers": 48, "tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e6}},
    ),
    "qwen2-sliding": (
        "qwen2",
        {"num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    ),
    "llama3": ("llama", {"hidden_size": 128, "num_key_value_heads": 1, "rope_parameters": LLAMA3_ROPE}),
    "llama-biased": (
        "llama",
        {
            "num_key_value_heads": 4,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0},
        },
    ),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 24}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3-moe": (
        "qwen3_moe",
        {
            "num_hidden_layers": 3,
            "head_dim": 32,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 24,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": 0,
        }
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "qwen35": ("qwen3_5_text", HYBRID | {"num_hidden_layers": 5, "tie_word_embeddings": True}),
    "qwen35-moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 48}),
    "qwen3-next": ("qwen3_next", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 48}),
    "kimi": (
        "kimi_linear",
        {"num_hidden_layers": 4, "num_key_value_heads": 4, "pad_token_id": 0, "kv_lora_rank": 64, "v_head_dim": 32}
        | {
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 16,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
        }
        | {
            "linear_attn_config": {
                "kda_layers": [1, 2, 4],
                "full_attn_layers": [3],
                "head_dim": 32,
                "num_heads": 4,
                "short_conv_kernel_size": 4,
            }
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": 24, "num_local_experts": 6, "num_experts_per_tok": 2}
        | {"intermediate_size": 64, "rope_parameters": YARN | {"truncate": False}},
    ),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": YARN
            | {"factor": 256.0, "original_max_position_embeddings": 32, "beta_fast": 4.0, "beta_slow": 1.0}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 32, "global_head_dim": 64}
        | {"sliding_window": 24, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "deepseek2": (
        "deepseek_v2",
        LATENT
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
        | {"num_experts_per_tok": 3, "routed_scaling_factor": 2.0}
        | {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": 32, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm-flash": ("glm4_moe_lite", LATENT | {"q_lora_rank": 32, "v_head_dim": 64}),
    "phi3": ("phi3", {"pad_token_id": 0, "sliding_window": 24}),
    "phi4": (
        "phi3",
        {"pad_token_id": 0, "hidden_size": 128, "tie_word_embeddings": True}
        | {"original_max_position_embeddings": 64, "rope_parameters": LONG_ROPE},
    ),
    "llama-1": ("llama", {"num_hidden_layers": 1, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
    "gpt2-unusual": (
        "gpt2",
        {
            "n_inner": 96,
            "activation_function": "gelu",
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
        },
    ),
}


def uniform(name: str, count: int) -> np.ndarray:
    """SplitMix64 from the start of the name's SHA-256, as multiples of 2^-23 in [-1, 1)."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little"))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(40)).astype(np.float32) / np.float32(1 << 23) - np.float32(1)


def weight(name: str, shape: list[int]) -> np.ndarray:
    """Matrices keep their input's size. Norms and biases are random too, so that ignoring one shows."""
    values = uniform(name, int(np.prod(shape))).reshape(shape)
    if len(shape) > 1:
        return values * np.sqrt(np.float32(3) / np.float32(np.prod(shape[-1:] if "experts" in name else shape[1:])))
    return values / np.float32(8) if name.endswith("bias") else values / np.float32(2) + np.float32(1)


def make_tokenizer() -> str:
    """Byte-level BPE with ChatML's control tokens as ids 0 to 2, and a few merges."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([(OUT.parents[2] / "LICENSE-MIT").read_text().lower()], trainer)
    assert tokenizer.get_vocab_size() == VOCABULARY
    return str(tokenizer.to_str())


def randomize(model: Any, damping: float) -> dict[str, list[int]]:
    """Sets every weight, and returns their shapes. Those of a layer are listed once, with N for its index."""
    shapes = {}
    for name, parameter in model.named_parameters():
        scale = damping if "o_proj" in name or "down_proj" in name else 1
        values = torch.from_numpy(weight(name, list(parameter.shape))) * scale
        from_one = "Gemma3RMSNorm" in type(model.get_submodule(name.rpartition(".")[0])).__name__
        parameter.data.copy_(values - 1 if from_one else values)
        shapes[re.sub(r"^model\.layers\.\d+\.", "model.layers.N.", name)] = list(parameter.shape)
    return shapes


def changed_weights(shapes: dict[str, list[int]], changes: list[tuple[str, float, float]]) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, shape in shapes.items():
        factor, offset = next((change[1:] for change in changes if name.endswith(change[0])), (1, 0))
        tensors[name] = torch.as_tensor(weight(name, shape)) * factor + offset
    return tensors


def stored_weights(recipe: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors of a recipe's file. Those that have `codes` are random bytes."""
    layers = range(recipe["config"].get("num_hidden_layers", 1))
    shapes = {name.replace(".N.", f".{layer}."): shape for name, shape in recipe["shapes"].items() for layer in layers}
    damping = [(f"{name}.weight", recipe["damping"], 0) for name in ["o_proj", "down_proj"]]
    # Gemma 3 stores its norms less one.
    less_one = [("norm.weight", 1, -1)] if recipe["config"]["model_type"].startswith("gemma3") else []
    tensors = changed_weights(shapes, recipe.get("changes", []) + damping + less_one)
    for name, shape in shapes.items():
        for codes in recipe.get("codes", []):
            if name.endswith(codes["ending"]):
                noise = (weight(name, [int(np.prod(shape))]) * 256).astype(np.int64)
                stored = torch.from_numpy(noise & codes["random_bits"] | codes["set_bits"]).to(torch.uint8)
                tensors[name] = stored.reshape(shape).view(torch.float8_e4m3fn if codes["is_fp8"] else torch.uint8)
    return tensors


def republish(model: Any, changes: list[tuple[str, float, float]]) -> tuple[Any, dict[str, list[int]]]:
    """Like `randomize`, for layers that differ: it sets the tensors of the saved file, and loads that."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        file = Path(folder, "model.safetensors")
        shapes = {name: list(tensor.shape) for name, tensor in safetensors.torch.load_file(file).items()}
        safetensors.torch.save_file(changed_weights(shapes, changes), file, {"format": "pt"})
        return type(model).from_pretrained(folder, attn_implementation="eager").eval(), shapes


def lead(scores: torch.Tensor, chosen: int) -> float:
    """The least by which the last of the `chosen` best scores of a row beats the next."""
    best = scores.topk(chosen + 1).values
    return float((best[:, -2] - best[:, -1]).min())


def margin(router: Any, scores: torch.Tensor) -> float:
    """The least by which a token's last chosen expert, or group of experts, beats the next."""
    has_sigmoid = hasattr(router, "e_score_correction_bias")
    if has_sigmoid:
        scores = 4 * (scores.sigmoid() + router.e_score_correction_bias)
    if hasattr(router, "per_expert_scale"):
        scores = scores.log()
    chosen = getattr(router, "top_k", 2)
    if (getattr(router, "num_group", None) or 1) == 1:
        return lead(scores, chosen)
    groups = scores.unflatten(-1, (router.num_group, -1))
    group_scores = groups.topk(2 if has_sigmoid else 1).values.sum(-1)
    best_groups = groups.take_along_dim(group_scores.topk(router.topk_group).indices[..., None], dim=1)
    return min(lead(group_scores, router.topk_group), lead(best_groups.flatten(1), chosen))


def find_case(model: Any, stride: int = 9, steps: int = 8) -> dict[str, Any]:
    """Takes the first prompt on whose greedy continuation rounding cannot change a pick, of a token or of an expert."""
    margins: list[float] = []
    for router in (module for name, module in model.named_modules() if name.endswith(("mlp.gate", "router"))):
        router.register_forward_hook(lambda router, _, out: margins.append(margin(router, out[0])))
    for seed in range(1000):
        prompt = np.random.default_rng(seed).integers(3, VOCABULARY, PROMPT_TOKENS).tolist()
        margins.clear()
        case = continuation(model, prompt, stride, steps)
        if min(margins, default=1) > 0.004 and all(
            top[0][1] - top[1][1] > 0.02 and top[0][0] != model.config.eos_token_id for top in case["generated"]
        ):
            return case
    raise SystemExit(f"every prompt of {model.config.model_type} ends in a near tie")


def make_recipe(model_type: str, settings: dict[str, Any], stride: int = 9, steps: int = 8) -> dict[str, Any]:
    common = GPT2 if model_type == "gpt2" else COMMON
    config = transformers.AutoConfig.for_model(model_type, **(common | settings))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    # Undamped, a deep stack of random layers amplifies the rounding of keys and values.
    damping = 0.25 if config.num_hidden_layers > 8 else 1.0
    changes = next((changes for start, changes in CHANGES.items() if model_type.startswith(start)), None)
    model, shapes = (model, randomize(model, damping)) if changes is None else republish(model, changes)
    case = find_case(model, stride, steps)
    recipe = {"config": json.loads(config.to_json_string()), "shapes": shapes, "damping": damping, "case": case}
    if "long_factor" in settings.get("rope_parameters", {}):
        # This one stays within the original window, so it has the short factors.
        recipe["short_case"] = continuation(model, case["prompt"][:60], stride, steps=1)
    return recipe | ({"changes": changes} if changes else {})


def main(*names: str) -> None:
    (OUT / "tokenizer.json").write_text(make_tokenizer() + "\n")
    for name in names or MODELS:
        (OUT / f"{name}.json").write_text(json.dumps(make_recipe(*MODELS[name])) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
