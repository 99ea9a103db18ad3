#!/usr/bin/env python3
"""Time to the first token about a new image beside llama.cpp, with the shapes of Qwen3-VL-2B and random weights.

pip install torch transformers pillow gguf
cargo build --release && tests/bench/image_any_size.py MODELS LLAMA_MTMD_CLI

The model is Q4_K_M. The projector is F16 or Q8_0, as the published ones are. Tallow is timed by a client, and
llama.cpp by its own clock, which leaves out reading and scaling the picture.
"""

import base64
import io
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import random_tokenizer
import shapes
from harness import TALLOW, Server, processor, serve
from PIL import Image

THREADS, ROUNDS = 2, 3
# This makes 432 tokens.
PICTURE_SIZE = (768, 576)
CONTROLS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
TEMPLATE = random_tokenizer.TEMPLATE.replace(
    "{{ message.content }}",
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '" + "".join(CONTROLS) + "' }}{% endfor %}{% endif %}",
)
ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
TEXT = shapes.ARCHITECTURES["Qwen3-1.7B"] | {"model_type": "qwen3_vl_text", "rope_parameters": ROPE}
VISION = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
VISION_EXTRAS = {"deepstack_visual_indexes": [5, 11, 17], "patch_size": 16, "num_position_embeddings": 2304}
PROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"shortest_edge": 4096, "longest_edge": 1 << 20}}


def write_random(quant: str, text: dict[str, Any], part: str, file: Path) -> None:
    """Converts a folder of zeros, and keeps the `part` of it with random values: `model` or `mmproj-model`."""
    if file.exists():
        return
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        folder = Path(scratch)
        text = text | {"eos_token_id": random_tokenizer.END_OF_TURN}
        settings = {"model_type": "qwen3_vl", "text_config": text, "vision_config": VISION | VISION_EXTRAS}
        shapes.write_folder(settings, folder)
        tokenizer = random_tokenizer.build()
        tokenizer.add_special_tokens(CONTROLS)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
        command = [TALLOW, "convert", scratch, str(folder / "model.gguf"), "--quant", quant]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        shapes.randomize(folder / f"{part}.gguf")
        (folder / f"{part}.gguf").rename(file)


def first_token(server: Server, picture: bytes) -> tuple[float, int]:
    """The seconds that it takes, and the prompt's tokens."""
    url = "data:image/jpeg;base64," + base64.b64encode(picture).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    body = {"model": "model", "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    seconds, answer = server.timed("/v1/chat/completions", body)
    return seconds, answer["usage"]["prompt_tokens"]


def peers_first_token(command: list[str], picture: bytes) -> tuple[float, int]:
    with tempfile.NamedTemporaryFile(suffix=".jpg") as file:
        file.write(picture)
        file.flush()
        asking = ["--image", file.name, "-p", "What is this?", "-n", "1", "--no-warmup", "--jinja", "-v"]
        log = subprocess.run(command + asking, capture_output=True, text=True, errors="replace", check=True).stderr
    [(milliseconds, count)] = re.findall(r"prompt eval time = *([\d.]+) ms / *(\d+)", log)
    return float(milliseconds) / 1e3, int(count)


def new_picture() -> bytes:
    file = io.BytesIO()
    Image.frombytes("RGB", (40, 20), random.randbytes(2400)).resize(PICTURE_SIZE).save(file, "JPEG")
    return file.getvalue()


def main(models: str, peer: str) -> None:
    model = Path(models, "random-Qwen3-VL-2B.gguf")
    write_random("q4_k_m", TEXT, "model", model)
    print(f"{processor()}, {THREADS} threads, medians of {ROUNDS}\n")
    print("| Projector | Prompt tokens | Tallow | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for quant in ["f16", "q8_0"]:
        projector = Path(models, f"random-Qwen3-VL-2B-projector-{quant}.gguf")
        write_random(quant, TEXT | {"num_hidden_layers": 4}, "mmproj-model", projector)
        flags = ["--mmproj", str(projector), "-t", str(THREADS), "-c", "2048"]
        theirs = [peer, "-m", str(model), *flags]
        with serve(model, *flags) as ours:
            pictures = [new_picture() for _ in range(ROUNDS)]
            rounds = [[*first_token(ours, picture), *peers_first_token(theirs, picture)] for picture in pictures]
        own, own_tokens, other, other_tokens = map(median, zip(*rounds, strict=True))
        print(
            f"| {quant} | {own_tokens} and {other_tokens} | {own:.1f} s | {other:.1f} s | {other / own:.2f}× |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
