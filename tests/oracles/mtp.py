#!/usr/bin/env python3
"""Give tiny models heads for multi-token prediction, and write their recipes and logits to tests/fixtures/heads.

    pip install torch transformers sentencepiece pytest
    tests/oracles/mtp.py LLAMA_CPP_SOURCE LLAMA_CPP_LIBRARIES

Qwen's logits are llama.cpp's, on what its own converter writes, since transformers drops that head. Gemma's are
transformers'. In each case the answer is one token again and again, so that every guess can be made to come true.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import converters
import safetensors.torch
import torch
import transformers
from tiny_models import OUT, changed_weights, republish

REPEATED = 70
ANSWER_TOKENS = 12
GUESSES = 3
# The logits of every so many tokens are kept.
STRIDE = 32


def read_recipe(name: str) -> dict[str, Any]:
    return dict(json.loads((OUT / f"{name}.json").read_text()))


def write_model(recipe: dict[str, Any], shapes: dict[str, list[int]], folder: Path) -> None:
    tensors = changed_weights(shapes, recipe["changes"])
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(recipe["config"]))
    (folder / "tokenizer.json").write_text((OUT / "tokenizer.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def kept(rows: list[list[float]]) -> list[list[list[float]]]:
    """By position, and then by guess."""
    short = [[round(logit, 4) for logit in row[::STRIDE]] for row in rows]
    return [short[start : start + GUESSES] for start in range(0, len(short), GUESSES)]


def qwen(name: str, source: str, program: Path) -> dict[str, Any]:
    recipe = read_recipe(name)
    recipe["config"]["mtp_num_hidden_layers"] = 1
    width = recipe["config"]["hidden_size"]
    layer = f"model.layers.{recipe['config']['layer_types'].index('full_attention')}."
    shapes = {key.replace(layer, "mtp.layers.0."): shape for key, shape in recipe["shapes"].items() if layer in key}
    shapes |= {f"mtp.{norm}.weight": [width] for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]}
    shapes["mtp.fc.weight"] = [width, 2 * width]
    prompt = recipe["case"]["prompt"]
    tokens = prompt + [REPEATED] * (ANSWER_TOKENS + GUESSES - 1)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        write_model(recipe, recipe["shapes"] | shapes, Path(folder))
        converters.llama_cpp(source, Path(folder), file)
        lines = subprocess.check_output(
            [str(part) for part in [program, file, len(prompt), GUESSES, *tokens]], text=True
        )
    rows = [[float(logit) for logit in line.split()] for line in lines.splitlines()]
    return {"shapes": shapes, "logits": kept(rows)}


@torch.no_grad()
def gemma(name: str) -> dict[str, Any]:
    recipe = read_recipe(name)
    with tempfile.TemporaryDirectory() as folder:
        write_model(recipe, recipe["shapes"], Path(folder))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    # As in the published ones, it has fewer query heads than its model.
    text = {key: value for key, value in recipe["config"].items() if key != "per_layer_config"}
    text |= {"hidden_size": 96, "num_attention_heads": 2, "global_head_dim": 64, "final_logit_softcapping": None}
    text |= {"num_hidden_layers": 2, "num_kv_shared_layers": 2, "layer_types": text["layer_types"][:2]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    text |= {"intermediate_size": 32}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=model.config.hidden_size)
    drafter, shapes = republish(transformers.Gemma4AssistantForCausalLM(config), recipe["changes"])

    rows = []
    embedded = model.get_input_embeddings()(torch.tensor([[REPEATED]]))
    for answered in range(ANSWER_TOKENS):
        tokens = recipe["case"]["prompt"] + [REPEATED] * answered
        out = model.model(torch.tensor([tokens]), return_shared_kv_states=True, use_cache=False)
        # While it decodes, a sliding layer has the keys of one window.
        keys = dict(out.shared_kv_states)
        window = model.config.sliding_window
        keys["sliding_attention"] = tuple(part[:, :, -window:] for part in keys["sliding_attention"])
        hidden = out.last_hidden_state[:, -1:]
        for _ in range(GUESSES):
            both = torch.cat([embedded, hidden], -1)
            guess = drafter(inputs_embeds=both, position_ids=torch.tensor([[len(tokens)]]), shared_kv_states=keys)
            hidden = guess.last_hidden_state
            rows.append(guess.logits[0, 0].tolist())
    return {"config": json.loads(config.to_json_string()), "shapes": shapes, "logits": kept(rows)}


def main(source: str, libraries: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "mtp_logits")
        includes = [f"-I{source}/include", f"-I{source}/ggml/include"]
        linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
        code = Path(__file__).with_name("mtp_logits.cpp")
        subprocess.run(["c++", str(code), *includes, *linking, "-o", str(program)], check=True)
        heads = {name: qwen(name, source, program) for name in ["qwen35", "qwen35-moe"]} | {"gemma4": gemma("gemma4")}
    for name, head in heads.items():
        head |= {"repeated": REPEATED, "stride": STRIDE}
        (OUT.parent / "heads" / f"{name}.json").write_text(json.dumps(head) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
