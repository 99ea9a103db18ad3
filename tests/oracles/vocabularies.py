#!/usr/bin/env python3
"""Check that each kind of GGUF tokenizer gives its folder's ids, on a text made of the whole vocabulary.

    pip install torch transformers sentencepiece protobuf mistral-common
    tests/oracles/vocabularies.py TALLOW LLAMA_CPP

LLAMA_CPP is llama.cpp's source folder. Its converter writes the GGUF files, and the `tokenizers` library gives the
expected ids. Llama 2's and Gemma 4's folders are gated, so they are rebuilt from the vocabularies in LLAMA_CPP/models.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import mistral_common
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from sentencepiece import sentencepiece_model_pb2

# The converter takes these for the architectures that it knows.
HUB_MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "google-bert/bert-base-cased": "BertModel",
    "google-bert/bert-base-multilingual-cased": "BertModel",
    "openai-community/gpt2": "GPT2LMHeadModel",
}
TOKENIZER_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]


def from_hub(name: str, folder: Path) -> None:
    snapshot = Path(snapshot_download(name, allow_patterns=TOKENIZER_FILES))
    for file in TOKENIZER_FILES:
        (folder / file).write_bytes((snapshot / file).read_bytes())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [HUB_MODELS[name]]}))


def tokenizer_fields(file: Path, *keys: str) -> list[Any]:
    fields = gguf.GGUFReader(file).fields
    return [fields[f"tokenizer.ggml.{key}"].contents() for key in keys]


def llama_2(source: Path, folder: Path) -> None:
    """A SentencePiece model, and the tokenizer.json that transformers makes of it."""
    pieces, scores, kinds = tokenizer_fields(
        source / "models/ggml-vocab-llama-spm.gguf", "tokens", "scores", "token_type"
    )
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.remove_extra_whitespaces = False
    for piece, score, kind in zip(pieces, scores, kinds, strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)


def gemma_4(file: Path, folder: Path) -> None:
    pieces, merges, kinds = tokenizer_fields(file, "tokens", "merges", "token_type")
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    pairs = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.decoder = tokenizers.decoders.Replace("▁", " ")
    whole = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    tokenizer.add_special_tokens([piece for piece, kind in zip(pieces, kinds, strict=True) if kind in whole])
    tokenizer.save(str(folder / "tokenizer.json"))


def convert(source: Path, folder: Path) -> Path:
    """The converter insists on a known pre-tokenizer even for word pieces, where llama.cpp then ignores it."""
    file = folder / "vocabulary.gguf"
    patch = "import conversion.bert; conversion.bert.BertModel.get_vocab_base_pre = lambda *_: 'default'"
    program = f"import convert_hf_to_gguf as converter; {patch}; converter.main()"
    command = [sys.executable, "-c", program, str(folder), "--vocab-only", "--outfile", str(file)]
    subprocess.run(command, cwd=source, check=True, stderr=subprocess.DEVNULL)
    return file


def whole_vocabulary(tokenizer: tokenizers.Tokenizer) -> str:
    """Each token as a word of its own, and as the end of another. Control tokens are left out."""
    words = (tokenizer.decode([token]).removeprefix("##") for token in range(tokenizer.get_vocab_size()))
    return "see [1] " + " ".join(f"{word} x{word}" for word in words)


def tokenize(tallow: str, model: Path, text: str) -> list[int]:
    command = [tallow, "tokenize", str(model)]
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    return [int(number) for number in re.findall(rb"\d+", output)]


def agrees(tallow: str, name: str, folder: Path, file: Path) -> bool:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Tallow merges at most a mebibyte as one word, and to SentencePiece the whole text is one.
    text = whole_vocabulary(tokenizer)
    parts = ["see " + text[start : start + 200_000] for start in range(0, len(text), 200_000)]
    expected = [token for part in parts for token in tokenizer.encode(part, add_special_tokens=False).ids]
    all_agree = True
    for kind, model in [("folder", folder), ("GGUF", file)]:
        ids = [token for part in parts for token in tokenize(tallow, model, part)]
        if ids == expected:
            print(f"{name}, {kind}: the same {len(ids)} ids")
            continue
        first = next(
            index for index, pair in enumerate(zip([*ids, -1], [*expected, -2], strict=False)) if pair[0] != pair[1]
        )
        ours, theirs = (
            [(token, tokenizer.id_to_token(token)) for token in own[first : first + 5]] for own in (ids, expected)
        )
        print(f"{name}, {kind}: {ours}, not {theirs}")
        all_agree = False
    return all_agree


def tekken_agrees(tallow: str, folder: Path) -> bool:
    """Mistral's own library has a real tekken.json, and gives the expected ids."""
    file = Path(mistral_common.__file__).with_name("data") / "tekken_240911.json"
    (folder / "tekken.json").write_bytes(file.read_bytes())
    reference = Tekkenizer.from_file(file)
    words = (reference.decode([token]) for token in range(reference.num_special_tokens, reference.n_words))
    text = "see " + " ".join(f"{word} x{word}" for word in words)
    expected = reference.encode(text, bos=False, eos=False)
    is_same = tokenize(tallow, folder, text) == expected
    print(f"Tekken: {'the same' if is_same else 'not the same'} {len(expected)} ids")
    return is_same


def main(tallow: str, llama_cpp: str) -> None:
    source = Path(llama_cpp).resolve()
    with tempfile.TemporaryDirectory() as path:
        outcomes = [tekken_agrees(tallow, Path(path))]
    for name in [*HUB_MODELS, "Llama 2", "Gemma 4"]:
        with tempfile.TemporaryDirectory() as path:
            folder = Path(path)
            if name == "Gemma 4":
                file = source / "models/ggml-vocab-gemma-4.gguf"
                gemma_4(file, folder)
            elif name == "Llama 2":
                llama_2(source, folder)
                file = convert(source, folder)
            else:
                from_hub(name, folder)
                file = convert(source, folder)
            outcomes.append(agrees(tallow, name, folder, file))
            if name.endswith("all-MiniLM-L6-v2"):
                # An older converter wrote this file of the same vocabulary, as it did most that are published.
                outcomes.append(agrees(tallow, "BGE", folder, source / "models/ggml-vocab-bert-bge.gguf"))
    if not all(outcomes):
        raise SystemExit("a GGUF tokenizer differs from its folder")


if __name__ == "__main__":
    main(*sys.argv[1:])
