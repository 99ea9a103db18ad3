#!/usr/bin/env python3
"""Check that Tallow computes what transformers does from the GGUF files that other converters write of the tiny models.

    pip install torch sentence-transformers sentencepiece protobuf pytest
    TALLOW_TEST_OLLAMA=PROGRAM tests/oracles/published_files.py LLAMA_CPP_SOURCE [NAME…]

It takes every recipe of a text model, an embedder or a reranker. published_vision.py has the models that see.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import converters
import numpy as np
import retrieval_models
import transformers
from sentencepiece import sentencepiece_model_pb2
from tiny_models import OUT

sys.path.append(str(OUT.parents[1] / "bench"))
from harness import serve

# The largest error of a logprob or a score, or a hundred times that of a cosine.
TOLERANCE = 0.02
# llama.cpp's converter refuses these, or leaves a part of them out.
NOT_FOR_LLAMA_CPP = {
    "mpnet": "it has no MPNet",
    "bert-reranker": "it drops the pooler",
    "qwen2-sliding": "it drops the sliding window",
    "mistral": "it drops the sliding window",
    "gpt2-unusual": "it has only GPT-2's own sizes and activation",
}
# The families whose files from Ollama's converter have a form of their own.
FOR_OLLAMA = {"gpt-oss-mxfp4", "deepseek3", "glm-flash", "phi3"}


def as_published(recipe: dict[str, Any]) -> dict[str, Any]:
    """The converters know some settings only by the names that published models have for them."""
    config = recipe["config"]
    if "files" not in recipe:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[config["model_type"]]]
        config["architectures"] = [kind.__name__.replace("UnifiedForCausalLM", "UnifiedForConditionalGeneration")]
        settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"}
        tokenizer = json.loads((OUT / "tokenizer.json").read_text())
        recipe["files"] = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}
    if "rope_theta" in config.get("rope_parameters", {}):
        config["rope_theta"] = config["rope_parameters"]["rope_theta"]
        if config["rope_parameters"]["rope_type"] != "default":
            config["rope_scaling"] = config["rope_parameters"] | {"type": config["rope_parameters"]["rope_type"]}
    if "per_layer_config" in config:
        wide_layer = config.pop("per_layer_config")["1"]
        config["global_head_dim"] = wide_layer["head_dim"]
        config["num_global_key_value_heads"] = wide_layer.get("num_key_value_heads")
    if config["model_type"] == "kimi_linear":
        recipe["renamed"] = {"layers.0.block_sparse_moe.": "layers.0.mlp."}
        config["first_k_dense_replace"] = 1
    if config["model_type"] == "gpt_oss":
        config["experts_per_token"] = config["num_experts_per_tok"]
        config["initial_context_length"] = config["rope_scaling"]["original_max_position_embeddings"]
    if config["model_type"] == "gpt2":
        config["n_ctx"] = config["n_positions"]
    return recipe


def write_sentencepiece(recipe: dict[str, Any], file: Path) -> None:
    """XLM-RoBERTa's own file, whose first three pieces stand for four control tokens, and which has no mask."""
    model = sentencepiece_model_pb2.ModelProto()
    model.normalizer_spec.precompiled_charsmap = retrieval_models.charsmap()
    kinds = model.SentencePiece.Type
    for piece, kind in [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)]:
        model.pieces.add(piece=piece, type=kind)
    for piece, score in recipe["files"]["tokenizer.json"]["model"]["vocab"][4:-1]:
        model.pieces.add(piece=piece, score=score)
    file.write_bytes(model.SerializeToString())


def logprob_distance(case: dict[str, Any], file: Path, *flags: str) -> float:
    with serve(file, "--quant", "f32", *flags) as server:
        answer = server.complete(case["prompt"], len(case["generated"]), n_probs=20, ignore_eos=False)[1]
    worst = 0.0
    for step, expected in zip(answer["completion_probabilities"], case["generated"], strict=True):
        top = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
        worst = max(worst, *(abs(top.get(token, -99) - logprob) for token, logprob in expected))
    return worst


def retrieval_distance(name: str, outputs: list[list[float]], file: Path) -> float:
    # GGUF has no key for where sentence-transformers cuts a text, so the long one is left out.
    texts, expected = retrieval_models.INPUTS["texts"][:-1], np.array(outputs[:-1])
    with serve(file) as server:
        if not name.endswith("reranker"):
            items = server.timed("/v1/embeddings", {"input": texts})[1]["data"]
            cosines = (np.array([item["embedding"] for item in items]) * expected).sum(axis=1)
            return 100 * float(abs(cosines - 1).max())
        results = server.timed("/v1/rerank", {"query": retrieval_models.INPUTS["query"], "documents": texts})[1]
    scores = np.array([one["relevance_score"] for one in sorted(results["results"], key=lambda one: one["index"])])
    if name != "qwen3-reranker":
        # From such a file Tallow gives the logit, as llama.cpp does.
        scores = 1 / (1 + np.exp(-scores))
    return float(abs(scores - expected[:, 0]).max())


def distances(source: str, name: str, recipe: dict[str, Any], folder: Path) -> dict[str, float]:
    """By the converter's name."""
    model_type = recipe["config"]["model_type"]
    retrieval_models.write_folder(as_published(recipe), folder)
    if model_type == "xlm-roberta":
        write_sentencepiece(recipe, folder / "sentencepiece.bpe.model")
    flags = ["--no-mtp"] * model_type.startswith(("qwen3_5", "qwen3_next"))
    flags += ["--sentence-transformers-dense-modules"] * (name == "embedding-gemma")
    files = {}
    if name not in NOT_FOR_LLAMA_CPP:
        files["llama.cpp"] = converters.llama_cpp(source, folder, folder.with_suffix(".gguf"), *flags)
    if name in FOR_OLLAMA:
        files["Ollama"] = converters.ollama(folder)
    if "outputs" in recipe:
        return {who: retrieval_distance(name, recipe["outputs"], file) for who, file in files.items()}
    overrides = converters.BYTE_LEVEL
    if name == "deepseek3":
        # Ollama writes no groups of experts, and runs the model without them.
        for key, setting in [("expert_group_count", "n_group"), ("expert_group_used_count", "topk_group")]:
            overrides = [*overrides, "--override-kv", f"deepseek2.{key}=int:{recipe['config'][setting]}"]
    return {who: logprob_distance(recipe["case"], file, *overrides) for who, file in files.items()}


def main(source: str, *names: str) -> None:
    wrong = []
    for file in sorted([*OUT.glob("*.json"), *retrieval_models.FOLDER.glob("*.json")]):
        name, recipe = file.stem, json.loads(file.read_text())
        if "shapes" not in recipe or "seeing" in recipe or (names and name not in names):
            continue
        with tempfile.TemporaryDirectory() as parent:
            folder = Path(parent, name)
            folder.mkdir()
            found = distances(source, name, recipe, folder)
        print(name, found or f"is not for llama.cpp's converter: {NOT_FOR_LLAMA_CPP[name]}", flush=True)
        wrong += [f"{who}'s {name}" for who, distance in found.items() if not distance < TOLERANCE]
    if wrong:
        raise SystemExit(f"Tallow reads another model from {', '.join(wrong)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
