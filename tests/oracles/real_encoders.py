#!/usr/bin/env python3
"""Check that real encoders embed as in sentence-transformers, from their folders and from GGUF.

    pip install torch sentence-transformers sentencepiece protobuf pytest
    tests/oracles/real_encoders.py LLAMA_CPP_SOURCE [MODEL…]

The GGUF files are those of `tallow convert`, and of llama.cpp's converter where that has the architecture.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import converters
import numpy as np
import sentence_transformers
from huggingface_hub import snapshot_download

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from harness import ROOT, TALLOW, serve

MODELS = ["sentence-transformers/all-mpnet-base-v2", "FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"]
TEXTS = [
    "A cat sat on the mat.",
    "Naïve CAFÉS don't serve unpronounceable 北京 🦙.",
    "Привет, мир!  Ｆｕｌｌ width,\ttabs and\nlines. नमस्ते",
    # Its tokens are further apart than MPNet's widest bucket.
    (ROOT / "LICENSE-MIT").read_text().strip(),
]


def least_cosine(expected: np.ndarray, model: object, *flags: str) -> float:
    with serve(str(model), *flags) as server:
        items = server.timed("/v1/embeddings", {"input": TEXTS})[1]["data"]
    return float((np.array([item["embedding"] for item in items]) * expected).sum(axis=1).min())


def cosines(source: str, name: str, scratch: Path) -> dict[str, float]:
    found = {}
    reference = sentence_transformers.SentenceTransformer(name)
    expected = np.asarray(reference.encode(TEXTS, batch_size=1, normalize_embeddings=True))
    found["folder"] = least_cosine(expected, name)
    file = scratch / "model.gguf"
    subprocess.run([TALLOW, "convert", name, str(file), "--quant", "f32"], check=True, capture_output=True)
    found["tallow convert"] = least_cosine(expected, file)
    if "xlm-roberta" in name:
        # The converter takes only the bare model, and of that no pooling.
        bare = scratch / "bare"
        reference[0].auto_model.save_pretrained(bare)
        tokenizer = Path(snapshot_download(name, allow_patterns=["sentencepiece.bpe.model", "tokenizer*.json"]))
        for part in ["sentencepiece.bpe.model", "tokenizer.json"]:
            shutil.copyfile(tokenizer / part, bare / part)
        (bare / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "XLMRobertaTokenizer"}))
        found["llama.cpp's converter"] = least_cosine(expected, converters.llama_cpp(source, bare, file))
    return found


def main(source: str, *names: str) -> None:
    least = 1.0
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            found = cosines(source, name, Path(scratch))
        print(name, found, flush=True)
        least = min(least, *found.values())
    if not least > 0.9999:
        raise SystemExit("Tallow embeds otherwise")


if __name__ == "__main__":
    main(*sys.argv[1:])
