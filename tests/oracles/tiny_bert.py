#!/usr/bin/env python3
"""Write tests/fixtures/tiny-bert.json: a random BERT embedder and reranker, and what transformers makes of some texts.

pip install torch transformers
tests/oracles/tiny_bert.py

The texts are those of embeddings.json. As in tiny_models.py, no weight is stored.
"""

import json
import string
from typing import Any

import torch
import transformers
from tiny_models import OUT, randomize

WINDOW = 512
# The embedder's sentence_bert_config.json cuts an input shorter than its window, as MiniLM's does.
LONGEST_INPUT = 256
CHARACTERS = string.ascii_lowercase + string.digits
TOKENS = [
    *["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    *CHARACTERS,
    *(f"##{character}" for character in CHARACTERS),
    *".,'?",
    *["the", "in", "of", "cat", "berlin", "line", "list", "cafe", "##ed", "##able"],
]
SIZES = {
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": WINDOW,
    "num_labels": 1,
}


def make_recipe(model: Any) -> dict[str, Any]:
    """Sets the weights of `model`, and returns how the tests make them again."""
    shapes = randomize(model, damping=1.0)
    no_case: dict[str, Any] = {"prompt": [], "scored": [], "generated": []}
    return {"config": json.loads(model.config.to_json_string()), "shapes": shapes, "damping": 1.0, "case": no_case}


def rounded(tensor: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in tensor.tolist()]


@torch.no_grad()
def main() -> None:
    inputs = json.loads((OUT.parent / "embeddings.json").read_text())
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(TOKENS)})
    embedder = transformers.BertModel(transformers.BertConfig(**SIZES)).eval()
    reranker = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES)).eval()
    everything: dict[str, Any] = {
        "tokenizer": json.loads(tokenizer.backend_tokenizer.to_str()),
        "embedder": make_recipe(embedder),
        "reranker": make_recipe(reranker),
        "vectors": [],
        "scores": [],
    }
    for text in inputs["texts"]:
        alone = tokenizer(text, truncation=True, max_length=LONGEST_INPUT, return_tensors="pt")
        everything["vectors"].append(rounded(embedder(**alone).last_hidden_state[0].mean(0)))
        pair = tokenizer(inputs["query"], text, truncation=True, max_length=WINDOW, return_tensors="pt")
        everything["scores"] += rounded(reranker(**pair).logits[0].sigmoid())
    (OUT.parent / "tiny-bert.json").write_text(json.dumps(everything, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
