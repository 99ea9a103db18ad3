#!/usr/bin/env python3
"""Time to the first token about a new image, beside transformers on the same cores.

pip install torch torchvision transformers pillow
cargo build --release && tests/bench/images.py [QUANT ...]

If the hub does not give SmolVLM-256M-Instruct, both sides run its shapes with random weights.
"""

import base64
import io
import random
import sys
import tempfile
import time
from statistics import median
from typing import Any

import huggingface_hub
import random_tokenizer
import torch
import transformers
from harness import Server, processor, serve
from PIL import Image
from serving import repeating

MODEL, THREADS, ROUNDS = "HuggingFaceTB/SmolVLM-256M-Instruct", 2, 3


def write_random_smolvlm(folder: str) -> None:
    labels = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    inner = random_tokenizer.build()
    inner.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *labels])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<|endoftext|>", eos_token="<end_of_utterance>"
    )
    template = (
        "{% for message in messages %}{{ message.role }}: "
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}"
        "{% endfor %}{% endif %}<end_of_utterance>\n{% endfor %}assistant:"
    )
    tiling = transformers.Idefics3ImageProcessor(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    transformers.Idefics3Processor(tiling, tokenizer, image_seq_len=64, chat_template=template).save_pretrained(folder)

    text = {"model_type": "llama", "vocab_size": 49280, "hidden_size": 576, "intermediate_size": 1536}
    text |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    text |= {"max_position_embeddings": 8192}
    vision = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    vision |= {"image_size": 512, "patch_size": 16}
    config = transformers.Idefics3Config(
        text_config=text,
        vision_config=vision,
        scale_factor=4,
        image_token_id=inner.token_to_id("<image>"),
        pad_token_id=0,
    )
    transformers.AutoModelForImageTextToText.from_config(config, dtype="bfloat16").save_pretrained(folder)


def real_or_random(scratch: str) -> str:
    """A folder with SmolVLM, or else `scratch`, with its shapes."""
    try:
        return str(huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    except OSError as refusal:
        print(refusal, file=sys.stderr)
    print(f"The hub does not give {MODEL}, so it has random weights and a made-up vocabulary.", flush=True)
    write_random_smolvlm(scratch)
    return scratch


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


def main(model: str, *quants: str) -> None:
    torch.set_num_threads(THREADS)
    inputs_of = transformers.AutoProcessor.from_pretrained(model)
    full, half = (
        transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=kind) for kind in ["float32", "bfloat16"]
    )
    print(f"{processor()}, {THREADS} threads, medians of {ROUNDS}\n")
    print(
        "| `--quant` | New image | transformers, float32 | Ratio | Second question | Slowest `/metrics` |\n"
        + "|---" * 6
        + "|"
    )
    for quant in quants or ["q8_0"]:
        with serve(model, "-t", THREADS, "--quant", quant) as server:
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
    with tempfile.TemporaryDirectory() as temporary:
        main(real_or_random(temporary), *sys.argv[1:])
