#!/usr/bin/env python3
"""Write tests/fixtures/embeddings.json: what sentence-transformers makes of a few texts.

pip install torch sentence-transformers
"""

import json
from pathlib import Path

import sentence_transformers
import tokenizers
import torch
import transformers
from tiny_models import OUT, randomize

QUERY = "How many people live in Berlin?"
TEXTS = [
    "A cat sat on the mat.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Naïve CAFÉS don't serve unpronounceable 北京 🦙.",
    # Longer than either model's window.
    " ".join(f"line {index} of a list" for index in range(110)),
]


def listed(tensor: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in tensor.tolist()]


if __name__ == "__main__":
    embedder = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    ranker = sentence_transformers.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    recipe = json.loads((OUT / "qwen3.json").read_text())
    decoder = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**recipe["config"]))
    randomize(decoder, recipe["damping"])
    tokenizer = tokenizers.Tokenizer.from_file(str(OUT / "tokenizer.json"))
    states = [decoder.model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0] for text in TEXTS]
    everything = {
        "query": QUERY,
        "texts": TEXTS,
        "minilm": list(map(listed, embedder.encode(TEXTS, convert_to_tensor=True))),
        "scores": listed(ranker.predict([(QUERY, text) for text in TEXTS], convert_to_tensor=True)),
        "lasttoken": [listed(state[-1]) for state in states],
        "mean_tokens": [listed(state.mean(0)) for state in states],
    }
    Path(OUT.parent, "embeddings.json").write_text(json.dumps(everything, separators=(",", ":")) + "\n")
