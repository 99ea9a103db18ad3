#!/usr/bin/env python3
"""Check that Tallow and llama-server embed alike from random BERT and Nomic GGUF files with BERT's real vocabulary,
and that Tallow tokenizes the whole of that vocabulary from those files as the `tokenizers` library does from its folder.

tests/oracles/bert_gguf.py LLAMA_SERVER
"""

import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from harness import llama_server, serve

TEXTS = [
    "Hello, World [1]!",
    "Naïve CAFÉS don't serve unpronounceable 北京 🦙.",
    "search_query: " + "a long one, " * 40,
]
WIDTH, INNER, WINDOW = 64, 96, 256
CONTROLS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def write(path: Path, architecture: str, pooling: gguf.PoolingType, words: list[str]) -> None:
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    sizes = {"context_length": WINDOW, "embedding_length": WIDTH, "feed_forward_length": INNER, "block_count": 2}
    for key, size in (sizes | {"attention.head_count": 2, "pooling_type": pooling}).items():
        writer.add_uint32(f"{architecture}.{key}", size)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_rope_freq_base(1000)
    writer.add_token_type_count(2)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([w if w in CONTROLS else w[2:] if w.startswith("##") else f"▁{w}" for w in words])
    writer.add_token_types([3 if word in CONTROLS else 1 for word in words])
    tables = {"token_embd": len(words), "token_types": 2} | (
        {"position_embd": WINDOW} if architecture == "bert" else {}
    )
    layer = {"attn_output": (WIDTH, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
    if architecture == "bert":
        layer |= {f"attn_{part}": (WIDTH, WIDTH) for part in "qkv"}
    else:
        layer |= {"attn_qkv": (3 * WIDTH, WIDTH), "ffn_gate": (INNER, WIDTH)}
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (rows, WIDTH) for name, rows in tables.items()}
    norms = ["token_embd_norm"]
    for index in range(2):
        norms += [f"blk.{index}.attn_output_norm", f"blk.{index}.layer_output_norm"]
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in layer.items()}
        if architecture == "bert":
            shapes |= {f"blk.{index}.{name}.bias": shape[:1] for name, shape in layer.items()}
    shapes |= {f"{name}.{part}": (WIDTH,) for name in norms for part in ["weight", "bias"]}
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(name.endswith("norm.weight"), 0.15, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    tokenizer = tokenizers.Tokenizer.from_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    words = [str(tokenizer.id_to_token(token)) for token in range(tokenizer.get_vocab_size())]
    everything = " ".join(f"{word} x{word.removeprefix('##')}" for word in words)
    expected = tokenizer.encode(everything, add_special_tokens=False).ids
    for name, pooling in [("bert", gguf.PoolingType.CLS), ("nomic-bert", gguf.PoolingType.MEAN)]:
        with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
            write(Path(file.name), name, pooling, words)
            with serve(file.name) as one, llama_server(sys.argv[1], Path(file.name), "--embeddings") as other:
                answers = [server.timed("/v1/embeddings", {"input": TEXTS})[1]["data"] for server in (one, other)]
                if one.timed("/tokenize", {"content": everything})[1]["tokens"] != expected:
                    raise SystemExit("the GGUF vocabulary gives other ids than its folder")
        ours, theirs = (np.array([item["embedding"] for item in answer]) for answer in answers)
        print(name, cosines := (ours * theirs).sum(axis=1))
        if not cosines.min() > 0.9999:
            raise SystemExit("llama-server reads another model from the file")
