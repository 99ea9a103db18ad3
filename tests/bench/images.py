#!/usr/bin/env python3
"""Time to the first token about a new image, beside transformers on the same cores.

pip install torch torchvision transformers pillow
cargo build --release && tests/bench/images.py [QUANT ...]
"""

import base64
import io
import random
import sys
import time
from statistics import median
from typing import Any

import torch
import transformers
from harness import Server, processor, serve
from PIL import Image
from serving import repeating

MODEL, THREADS, ROUNDS = "HuggingFaceTB/SmolVLM-256M-Instruct", 2, 3


def new_picture() -> bytes:
    """Smooth noise, of which no two tiles are alike. It makes nine of them."""
    file = io.BytesIO()
    Image.frombytes("RGB", (40, 20), random.randbytes(2400)).resize((1000, 500)).save(file, "JPEG")
    return file.getvalue()


def tallow(server: Server, picture: bytes, question: str) -> float:
    messages = [{"role": "user", "content": question, "images": [base64.b64encode(picture).decode()]}]
    return server.timed(
        "/api/chat", {"model": "model", "messages": messages, "stream": False, "options": {"num_predict": 1}}
    )[0]


def stock(model: Any, inputs_of: Any, picture: bytes) -> float:
    start = time.perf_counter()
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    text = inputs_of.apply_chat_template(chat, add_generation_prompt=True)
    model.generate(
        **inputs_of(text=text, images=[Image.open(io.BytesIO(picture))], return_tensors="pt"), max_new_tokens=1
    )
    return time.perf_counter() - start


def main(*quants: str) -> None:
    torch.set_num_threads(THREADS)
    inputs_of = transformers.AutoProcessor.from_pretrained(MODEL)
    full, half = (
        transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=kind) for kind in ["float32", "bfloat16"]
    )
    print(f"{processor()}, {THREADS} threads, medians of {ROUNDS}\n")
    print(
        "| `--quant` | New image | transformers, float32 | Ratio | Second question | Slowest `/metrics` |\n"
        + "|---" * 6
        + "|"
    )
    for quant in quants or ["q8_0"]:
        with serve(MODEL, "-t", THREADS, "--quant", quant) as server:
            print(row(server, quant, lambda picture: stock(full, inputs_of, picture)), flush=True)
    print(f"\ntransformers at bfloat16, one run: {stock(half, inputs_of, new_picture()):.1f} s")


def row(server: Server, quant: str, peer: Any) -> str:
    waits: list[float] = []
    rounds = []
    for picture in (new_picture() for _ in range(ROUNDS)):
        with repeating(lambda: waits.append(server.timed("/metrics")[0]), 0.1):
            ours = [tallow(server, picture, question) for question in ["What is this?", "Which colours does it have?"]]
        rounds.append([*ours, peer(picture)])
    first, second, theirs = map(median, zip(*rounds, strict=True))
    again = f"{second * 1e3:.0f} ms, {first / second:.0f}× sooner"
    return (
        f"| `{quant}` | {first:.1f} s | {theirs:.1f} s | {theirs / first:.2f}× | {again} | {max(waits) * 1e3:.0f} ms |"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
