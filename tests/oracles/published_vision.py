#!/usr/bin/env python3
"""Check that Tallow gives transformers' logprobs on what other converters write of the tiny vision models.

    pip install torch transformers sentencepiece pytest
    TALLOW_TEST_OLLAMA=PROGRAM tests/oracles/published_vision.py LLAMA_CPP_SOURCE [NAME…]

`ollama create` writes one file, with the encoder inside it. llama.cpp's converter writes a model and its projector.
"""

import base64
import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import converters
import safetensors.torch
import tokenizers
from tiny_models import OUT, changed_weights

sys.path.append(str(OUT.parents[1] / "bench"))
from harness import serve

NAMES = ["qwen3-vl", "qwen3-vl-moe", "qwen35-vision", "gemma4-vision", "gemma4-vision-large"]
# Ollama does not write M-RoPE's sections, and this model's are not the usual ones.
NOT_FOR_OLLAMA = {"qwen3-vl"}
TOLERANCE = 0.02
CLASSES = {"qwen3_vl": "Qwen3VL", "qwen3_vl_moe": "Qwen3VLMoe", "qwen3_5": "Qwen3_5", "gemma4": "Gemma4"}


def write_folder(recipe: dict[str, Any], folder: Path) -> None:
    """Writes a model as its family is published."""
    tensors = changed_weights(recipe["shapes"], recipe["changes"])
    tensors |= {name: stack.transpose(1, 2).contiguous() for name, stack in tensors.items() if ".experts." in name}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config = copy.deepcopy(recipe["config"])
    config["architectures"] = [CLASSES[config["model_type"]] + "ForConditionalGeneration"]
    # Ollama knows these settings only by the names that the published models have for them.
    text = config["text_config"]
    if config["model_type"].startswith("qwen3_vl"):
        text["rope_scaling"] = text.pop("rope_parameters")
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    if "num_local_experts" in text:
        text["num_experts"] = text.pop("num_local_experts")
    if "per_layer_config" in text:
        text["global_head_dim"] = text.pop("per_layer_config")["1"]["head_dim"]
    tokenizer = tokenizers.Tokenizer.from_file(str(OUT / "tokenizer.json"))
    tokenizer.add_special_tokens(recipe["seeing"]["controls"])
    if config["model_type"] == "gemma4":
        # llama.cpp's converter drops those of Gemma's embeddings that have no token.
        missing = text["vocab_size"] - tokenizer.get_vocab_size()
        tokenizer.add_special_tokens([f"<unused{index}>" for index in range(missing)])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": config,
        "preprocessor_config.json": recipe["seeing"]["processor"],
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"},
    }
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings))


def distance(recipe: dict[str, Any], model: Path, *flags: object) -> float:
    seeing, case = recipe["seeing"], recipe["case"]
    # llama.cpp's converter writes no limits on an image's tokens.
    processor = seeing["processor"]
    if "max_soft_tokens" in processor:
        limits = [1, processor["max_soft_tokens"]]
    else:
        limits = [
            processor["size"][key] // (2 * processor["patch_size"]) ** 2 for key in ["shortest_edge", "longest_edge"]
        ]
    pictures = [(OUT.parent / "pictures" / f"{name}.png").read_bytes() for name in seeing["pictures"]]
    prompt = {
        "prompt_string": seeing["text"],
        "multimodal_data": [base64.b64encode(file).decode() for file in pictures],
    }
    with serve(model, "--image-min-tokens", limits[0], "--image-max-tokens", limits[1], *flags) as server:
        answer = server.complete(prompt, len(case["generated"]), n_probs=20, ignore_eos=False)[1]
    if answer["tokens_evaluated"] != len(case["prompt"]):
        raise SystemExit(f"{model} has {answer['tokens_evaluated']} tokens in its prompt, not {len(case['prompt'])}")
    worst = 0.0
    for step, expected in zip(answer["completion_probabilities"], case["generated"], strict=True):
        top = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
        worst = max(worst, *(abs(top.get(token, -99) - logprob) for token, logprob in expected))
    return worst


def from_llama_cpp(source: str, recipe: dict[str, Any], folder: Path) -> float:
    head = ["--no-mtp"] if recipe["config"]["model_type"] == "qwen3_5" else []
    model = converters.llama_cpp(source, folder, folder / "model.gguf", *head)
    projector = converters.llama_cpp(source, folder, folder / "mmproj.gguf", "--mmproj")
    return distance(recipe, model, "--mmproj", projector)


def main(source: str, *names: str) -> None:
    distances = {}
    for name in names or NAMES:
        recipe = json.loads((OUT / f"{name}.json").read_text())
        with tempfile.TemporaryDirectory() as folder:
            write_folder(recipe, Path(folder))
            distances[name] = [from_llama_cpp(source, recipe, Path(folder))]
            if name not in NOT_FOR_OLLAMA:
                distances[name].append(distance(recipe, converters.ollama(Path(folder)), *converters.BYTE_LEVEL))
        print(name, distances[name], flush=True)
    if not all(max(both) < TOLERANCE for both in distances.values()):
        raise SystemExit("Tallow reads another model from one of the files")


if __name__ == "__main__":
    main(*sys.argv[1:])
