"""Write what llama.cpp's samplers leave of fixed logits, for the tests of Tallow's own.

python tests/oracles/samplers.py LIBLLAMA    The library is that of llama.cpp b9222.
"""

import ctypes
import json
import math
import random
import sys
import tempfile
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import gguf

OUT = Path(__file__).resolve().parents[2] / "runtime" / "src" / "sample" / "llama_cpp.json"
VOCABULARY = [*"abcdefghijklmnopqrstuvwxyz:*", "a:", "bc"]
CONTEXT_LENGTH = 1024

Chain = list[tuple[str, list[float]]]


class Candidate(ctypes.Structure):
    _fields_ = (("id", c_int32), ("logit", c_float), ("p", c_float))


class Candidates(ctypes.Structure):
    _fields_ = (("data", POINTER(Candidate)), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


class ModelParams(ctypes.Structure):
    """`llama_model_params`, of which only one field is set here."""

    _fields_ = (("before", c_int64 * 8), ("vocab_only", c_bool), ("after", c_int64 * 8))


def call(library: ctypes.CDLL, name: str, *arguments: Any) -> c_void_p:
    function = getattr(library, f"llama_{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def load_vocabulary(library: ctypes.CDLL, path: Path) -> c_void_p:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(VOCABULARY)
    writer.add_token_merges(["b c"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    library.llama_model_default_params.restype = ModelParams
    params = library.llama_model_default_params()
    params.vocab_only = True
    return call(library, "model_get_vocab", call(library, "model_load_from_file", bytes(path), params))


def arguments_of(name: str, numbers: list[float], vocabulary: c_void_p, breakers: list[str]) -> list[Any]:
    min_keep = c_size_t(0)
    if name == "top_k":
        return [int(numbers[0])]
    if name == "xtc":
        return [c_float(1), c_float(numbers[0]), min_keep, c_uint32(0)]
    if name == "dry":
        texts = (c_char_p * len(breakers))(*map(str.encode, breakers))
        settings = [*map(c_float, numbers[:2]), *map(int, numbers[2:])]
        return [vocabulary, CONTEXT_LENGTH, *settings, texts, c_size_t(len(breakers))]
    return [c_float(numbers[0]), *([] if name in ("temp", "top_n_sigma") else [min_keep])]


def main() -> None:
    library = ctypes.CDLL(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = load_vocabulary(library, Path(folder) / "vocabulary.gguf")
    generator = random.Random(1)
    logits = [round(generator.random() ** 2 * 6 - 1, 3) for _ in VOCABULARY]

    def case(chain: Chain, text: str = "", breakers: tuple[str, ...] = ()) -> dict[str, Any]:
        history = [VOCABULARY.index(token) for token in text.split()]
        data = (Candidate * len(logits))(*(Candidate(token, logit, 0) for token, logit in enumerate(logits)))
        candidates = Candidates(data, len(logits), -1, False)
        for name, numbers in chain:
            sampler = call(library, f"sampler_init_{name}", *arguments_of(name, numbers, vocabulary, list(breakers)))
            for token in history:
                call(library, "sampler_accept", sampler, token)
            call(library, "sampler_apply", sampler, ctypes.byref(candidates))
        weights = {left.id: math.exp(left.logit) for left in candidates.data[: candidates.size]}
        total = sum(weights.values())
        kept = {token: float(f"{weight / total:.5g}") for token, weight in sorted(weights.items()) if weight > 0}
        return {"chain": chain, "history": history, "breakers": breakers, "kept": kept}

    alone: dict[str, list[float]] = {
        "temp": [0.5],
        "top_k": [1, 7],
        "top_p": [0.3, 0.9],
        "min_p": [0.05, 0.5],
        "typical": [0.1, 0.5, 0.95],
        "top_n_sigma": [0.5, 1, 2],
        "xtc": [0.02, 0.08, 0.45],
    }
    cases = [case([(name, [value])]) for name, values in alone.items() for value in values]
    several: Chain = [("temp", [3]), ("min_p", [0.2]), ("typical", [0.8]), ("top_k", [9]), ("xtc", [0.12])]
    cases += [case(several), case(several[::-1])]
    for text in ["a b c d e a b c x a b c", "q a: r s t q a: r s", "k x y z m k x y z", "m m m m m m", "a b : a b"]:
        cases.append(case([("dry", [0.8, 1.75, 2, 64])], text))
        cases.append(case([("dry", [2, 1.1, 1, 7])], text, (":", "xy")))
    lines = ",\n".join(json.dumps(each) for each in cases)
    OUT.write_text(
        f'{{"logits": {json.dumps(logits)},\n"vocabulary": {json.dumps(VOCABULARY)},\n"cases": [\n{lines}\n]}}\n'
    )


if __name__ == "__main__":
    main()
