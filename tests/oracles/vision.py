#!/usr/bin/env python3
"""Draw some pictures, and write what transformers makes of them to tests/fixtures: with two tiny random vision models,
and with SmolVLM-256M-Instruct in f32.

    pip install torch torchvision transformers pillow
    tests/oracles/vision.py
"""

import json
from typing import Any

import tokenizers
import torch
import transformers
from logprobs import top_five
from PIL import Image, ImageDraw, ImageFont
from tiny_models import COMMON, OUT, VOCABULARY, randomize

PICTURES = OUT.parent / "pictures"
SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = "copy the <__media__> and<__media__>\nsoftware, without any warranty of any kind <__media__>!"
ENCODER = {
    "hidden_size": 72,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "patch_size": 8,
}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}


def draw() -> None:
    PICTURES.mkdir(exist_ok=True)
    pictures = {
        name: Image.new("RGB", size, "white")
        for name, size in [("circle", (400, 300)), ("word", (700, 170)), ("tower", (150, 330)), ("tile", (512, 512))]
    }
    circle, word, tower, tile = map(ImageDraw.Draw, pictures.values())
    circle.ellipse((110, 60, 290, 240), fill="red")
    word.text((40, 20), "OPEN LATE", fill="black", font=ImageFont.load_default(110))
    tower.polygon([(75, 30), (20, 140), (130, 140)], fill="green")
    tower.rectangle((30, 180, 120, 270), fill="blue")
    for index in range(8):
        tile.pieslice(
            (20 + 9 * index, 30, 500, 470 - 20 * index),
            45 * index,
            45 * index + 40,
            fill=(30 * index, 250 - 30 * index, 90),
        )
    for name, picture in pictures.items():
        picture.save(PICTURES / f"{name}.png", optimize=True)


def picture(name: str) -> Image.Image:
    return Image.open(PICTURES / f"{name}.png")


def greedy(model: Any, inputs: Any, steps: int) -> list[list[tuple[int, float]]]:
    output = model.generate(
        **inputs, max_new_tokens=steps, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return [top_five(logits[0]) for logits in output.logits]


def tiny_tokenizer(controls: list[str], **roles: str) -> Any:
    inner = tokenizers.Tokenizer.from_file(str(OUT / "tokenizer.json"))
    inner.add_special_tokens(controls)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<|endoftext|>", extra_special_tokens=roles
    )


def write_tiny(name: str, config: Any, processor: Any, marker: str, controls: list[str]) -> None:
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    shapes, names = randomize(model, damping=1.0), ["circle", "tower", "word"]
    inputs = processor(
        text=TEXT.replace("<__media__>", marker), images=[list(map(picture, names))], return_tensors="pt"
    )
    generated = greedy(model, inputs, 6)
    assert all(top[0][1] - top[1][1] > 0.02 for top in generated), "a pick is a near tie"
    recipe = {
        "config": json.loads(config.to_json_string()),
        "shapes": shapes,
        "damping": 1.0,
        "case": {"prompt": inputs["input_ids"][0].tolist(), "scored": [], "generated": generated},
        "seeing": {
            "controls": controls,
            "processor": json.loads(processor.image_processor.to_json_string()),
            "text": TEXT,
            "pictures": names,
        },
    }
    (OUT / f"{name}.json").write_text(json.dumps(recipe) + "\n")


def tiny_gemma3() -> None:
    controls = ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]
    tokenizer = tiny_tokenizer(controls, boi_token=controls[0], eoi_token=controls[1], image_token=controls[2])
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64}, **COLOURS)
    # The window is shorter than an image, so that both masks count at once.
    text = COMMON | {"vocab_size": VOCABULARY + 32, "head_dim": 32, "sliding_window": 12, "sliding_window_pattern": 2}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=ENCODER | {"image_size": 64, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=VOCABULARY,
        eoi_token_index=VOCABULARY + 1,
        image_token_index=VOCABULARY + 2,
    )
    write_tiny(
        "gemma3-vision",
        config,
        transformers.Gemma3Processor(images, tokenizer, image_seq_length=16),
        controls[0],
        controls,
    )


def tiny_idefics3() -> None:
    labels = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    controls = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *labels]
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 144}, max_image_size={"longest_edge": 48}, **COLOURS
    )
    config = transformers.Idefics3Config(
        text_config=COMMON | {"model_type": "llama", "vocab_size": VOCABULARY + 32},
        vision_config=ENCODER | {"image_size": 48},
        image_token_id=VOCABULARY,
        pad_token_id=0,
    )
    write_tiny(
        "idefics3",
        config,
        transformers.Idefics3Processor(images, tiny_tokenizer(controls), image_seq_len=9),
        controls[0],
        controls,
    )


@torch.no_grad()
def smolvlm() -> None:
    processor = transformers.AutoProcessor.from_pretrained(SMOL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL, dtype=torch.float32).eval()
    answers = []
    for name, question in [
        ("circle", "What colour is the circle?"),
        ("word", "What does it say?"),
        ("tower", "Which shapes are there?"),
    ]:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        inputs = processor(
            text=processor.apply_chat_template(chat, add_generation_prompt=True),
            images=[picture(name)],
            return_tensors="pt",
        )
        text = processor.decode([top[0][0] for top in greedy(model, inputs, 16)], skip_special_tokens=True)
        answers.append(
            {"picture": name, "question": question, "prompt_tokens": inputs["input_ids"].shape[1], "text": text}
        )
    pixels = processor.image_processor(
        [picture("tile")], do_resize=False, do_image_splitting=False, return_tensors="pt"
    )
    rows = model.model.get_image_features(pixels["pixel_values"], return_dict=True).pooler_output[0]
    every_ninth = [[round(value, 3) for value in row] for row in rows[::9].tolist()]
    (OUT.parent / "smolvlm-256m.json").write_text(
        json.dumps({"answers": answers, "every_ninth_row": every_ninth}) + "\n"
    )


if __name__ == "__main__":
    draw()
    tiny_gemma3()
    tiny_idefics3()
    smolvlm()
