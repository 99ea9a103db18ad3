#!/usr/bin/env python3
"""Have transformers run tiny random models that take images of any size, and write their recipes to tests/fixtures/tiny.

    pip install torch torchvision transformers pillow
    tests/oracles/vision_any_size.py [NAME…]

Each case is a chat of three turns, with three pictures of different shapes.
"""

import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from tiny_models import CHANGES, COMMON, EXPERTS, GEMMA4, HYBRID, OUT, VOCABULARY, margin, republish
from transformers.models.gemma4 import image_processing_gemma4
from vision import COLOURS, greedy, picture, tiny_tokenizer

PICTURES = ["circle", "tower", "word"]
TURNS = ["copy the <__media__> and", "of any kind", "<__media__>\nsoftware<__media__>, without"]
QWEN_CONTROLS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
GEMMA_CONTROLS = ["<|image>", "<|image|>", "<image|>"]
TEXT = COMMON | {"vocab_size": VOCABULARY + 32}


class Model(NamedTuple):
    config: Any
    images: Any
    controls: list[str]
    # The end of a tensor's name, and a factor and an offset for its values. The first match counts.
    changes: list[tuple[str, float, float]]


def qwen(kind: Any, text: dict[str, Any], deepstack: list[int], changes: list[tuple[str, float, float]]) -> Model:
    vision: dict[str, Any] = {"depth": 3, "hidden_size": 48, "intermediate_size": 80, "num_heads": 2, "patch_size": 32}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 49, "deepstack_visual_indexes": deepstack}
    config = kind(
        text_config=TEXT | text,
        vision_config=vision,
        vision_start_token_id=VOCABULARY,
        image_token_id=VOCABULARY + 1,
        vision_end_token_id=VOCABULARY + 2,
        video_token_id=VOCABULARY + 3,
        tie_word_embeddings=False,
    )
    # The word is too large for this range, the tower too small, and the circle is only rounded.
    size = {"shortest_edge": 12 * 64 * 64, "longest_edge": 31 * 64 * 64}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=32, **COLOURS)
    return Model(config, images, QWEN_CONTROLS, [("pos_embed.weight", 4, 0), *changes])


def mrope(sections: list[int], **more: float) -> dict[str, Any]:
    """With so low a base, the slowest pairs turn too, and so show which axis they follow."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": sections} | more}


def gemma4(text: dict[str, Any], **vision: bool) -> Model:
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "patch_size": 8, "head_dim": 16}
    config = transformers.Gemma4Config(
        text_config=TEXT | GEMMA4 | {"vocab_size_per_layer_input": VOCABULARY + 32, "sliding_window": 12} | text,
        vision_config=sizes
        | {"num_attention_heads": 3, "num_key_value_heads": 3, "position_embedding_size": 96}
        | vision,
        boi_token_id=VOCABULARY,
        image_token_id=VOCABULARY + 1,
        eoi_token_id=VOCABULARY + 2,
    )
    # The processor takes no fewer than 70 tokens unless it is told to, and the emulator of CUDA is slow.
    image_processing_gemma4._SUPPORTED_SOFT_TOKENS = (20,)
    images = transformers.Gemma4ImageProcessor(patch_size=8, max_soft_tokens=20)
    # A scalar's own value is between 0.5 and 1.5.
    bounds = [("_min", -1.5, 0.0), ("_max", 1.5, 0.0), ("std_bias", 32, 0), ("embedding_table", 32, 0)]
    return Model(config, images, GEMMA_CONTROLS, bounds + CHANGES["gemma4"])


QWEN3 = {"num_hidden_layers": 3, "head_dim": 32} | mrope([7, 5, 4])
MODELS: dict[str, Callable[[], Model]] = {
    "qwen3-vl": lambda: qwen(transformers.Qwen3VLConfig, QWEN3, [0, 2], []),
    "qwen3-vl-moe": lambda: qwen(
        transformers.Qwen3VLMoeConfig, QWEN3 | EXPERTS | {"num_hidden_layers": 2} | mrope([6, 5, 5]), [1], []
    ),
    "qwen35-vision": lambda: qwen(
        transformers.Qwen3_5Config,
        HYBRID | mrope([3, 3, 2], partial_rotary_factor=0.5),
        [],
        [("merger.norm.weight", 1, 0), *CHANGES["qwen3_5"]],
    ),
    "gemma4-vision": lambda: gemma4(
        {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2}, use_clipped_linears=True
    ),
    "gemma4-vision-large": lambda: gemma4(
        {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
        standardize=True,
    ),
}


def inputs_of(model: Model, text: str) -> dict[str, torch.Tensor]:
    """What the model's whole processor gives. That one cannot be made without a processor of video and of audio."""
    inputs = dict(model.images(list(map(picture, PICTURES)), return_tensors="pt"))
    if "image_grid_thw" in inputs:
        counts = inputs["image_grid_thw"].prod(-1) // model.images.merge_size**2
    else:
        counts = inputs.pop("num_soft_tokens_per_image")
    before, token, after = model.controls[:3]
    for count in counts:
        text = text.replace("<__media__>", before + token * int(count) + after, 1)
    ids = torch.tensor([tiny_tokenizer(model.controls).encode(text)])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == model.config.image_token_id).int()}


def make_recipe(model: Model) -> dict[str, Any]:
    built, shapes = republish(transformers.AutoModelForImageTextToText.from_config(model.config), model.changes)
    margins: list[float] = []
    for router in (module for name, module in built.named_modules() if name.endswith("mlp.gate")):
        # A near tie among an image's many tokens is diluted by attention. One in the last token is not.
        router.register_forward_hook(lambda router, _, out: margins.append(margin(router, out[0][-1:])))
    roles = ["user", "assistant", "user"]
    chat = "".join(f"<|im_start|>{role}\n{turn}<|im_end|>\n" for role, turn in zip(roles, TURNS, strict=True))
    # Take the first prompt on whose greedy continuation rounding cannot change a pick, of a token or of an expert.
    for word in dict.fromkeys((OUT.parents[2] / "LICENSE-MIT").read_text().lower().split()):
        text = f"{chat}<|im_start|>assistant\n{word}"
        inputs = inputs_of(model, text)
        margins.clear()
        generated = greedy(built, inputs, 6)
        if len(generated) < 6 or min(margins, default=1) < 0.02:
            continue
        if all(top[0][1] - top[1][1] > 0.04 and top[0][0] < VOCABULARY for top in generated):
            processor = json.loads(model.images.to_json_string())
            return {
                "config": json.loads(model.config.to_json_string()),
                "shapes": shapes,
                "damping": 1.0,
                "changes": model.changes,
                "case": {"prompt": inputs["input_ids"][0].tolist(), "scored": [], "generated": generated},
                "seeing": {"controls": model.controls, "processor": processor, "text": text, "pictures": PICTURES},
            }
    raise SystemExit("every prompt ends in a near tie")


if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        (OUT / f"{name}.json").write_text(json.dumps(make_recipe(MODELS[name]())) + "\n")
