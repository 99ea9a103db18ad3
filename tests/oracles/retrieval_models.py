#!/usr/bin/env python3
"""Write tests/fixtures/retrieval: tiny random embedders and rerankers, and what sentence-transformers makes of texts.

    pip install torch sentence-transformers sentencepiece protobuf
    tests/oracles/retrieval_models.py [NAME…]

The texts are those of embeddings.json. As in tiny_models.py, no weight is stored.
"""

import json
import string
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import sentence_transformers
import sentencepiece
import tokenizers
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2
from tiny_models import COMMON, OUT, stored_weights, weight

FOLDER = OUT.parent / "retrieval"
INPUTS = json.loads((OUT.parent / "embeddings.json").read_text())
WINDOW = 512
# An embedder's sentence_bert_config.json cuts an input shorter than its window, as MiniLM's does.
LONGEST_INPUT = 256
WIDTH = 64
CHARACTERS = string.ascii_lowercase + string.digits
WORDS = ["the", "in", "of", "cat", "berlin", "line", "list", "cafe"]
WORD_PIECES = [*CHARACTERS, *(f"##{character}" for character in CHARACTERS), *".,'?", *WORDS, "##ed", "##able"]
ENCODER = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}

# A folder's JSON files, by their paths.
Files = dict[str, Any]


def files_of(tokenizer: Any) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {file.name: json.loads(file.read_text()) for file in Path(folder).glob("tokenizer*.json")}


def ids(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def bert_tokenizer() -> Any:
    return transformers.BertTokenizer(vocab=ids(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORD_PIECES]))


def mpnet_tokenizer() -> Any:
    return transformers.MPNetTokenizer(vocab=ids(["<s>", "<pad>", "</s>", "<unk>", "[UNK]", *WORD_PIECES, "<mask>"]))


def charsmap() -> bytes:
    """A few of the rules that XLM-RoBERTa's normalizer has, compiled by SentencePiece."""
    rules = {"\t": " ", "\n": " ", "\r": " ", "É": "E"}
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(f"{ord(before):X}\t{ord(after):X}\n" for before, after in rules.items())
        file.flush()
        compiled = sentencepiece.SentencePieceNormalizer(rule_tsv=file.name).serialized_model_proto()
    return bytes(sentencepiece_model_pb2.ModelProto.FromString(compiled).normalizer_spec.precompiled_charsmap)


def unigram_tokenizer() -> Any:
    pieces = ["▁", *string.ascii_letters, *string.digits, *".,'?", *(f"▁{word}" for word in WORDS), "ed", "able"]
    scored = [(piece, -3 - index / 64) for index, piece in enumerate(pieces)]
    controls = [(control, 0.0) for control in ["<s>", "<pad>", "</s>", "<unk>"]]
    vocabulary = [*controls, *scored, ("<mask>", 0.0)]
    return transformers.XLMRobertaTokenizer(vocab=vocabulary, _spm_precompiled_charsmap=charsmap())


def byte_level_tokenizer(words: list[str], template: str) -> Any:
    """The tokenizer of tiny_models.py with some more tokens, and with `template` around a text."""
    backend = tokenizers.Tokenizer.from_file(str(OUT / "tokenizer.json"))
    backend.add_tokens(words)
    controls = [("<|endoftext|>", 0), ("<|im_start|>", 1), ("<|im_end|>", 2)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single=template, special_tokens=controls)
    names = {"pad_token": "<|endoftext|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


def make_recipe(kind: Any, settings: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    settings = settings | {"vocab_size": len(tokenizer), "architectures": [kind.__name__]}
    config = kind.config_class(**settings)
    shapes = {name: list(parameter.shape) for name, parameter in kind(config).named_parameters()}
    # EmbeddingGemma's sliding window is halved in `config`, and not in the published file.
    published = json.loads(config.to_json_string()) | settings
    return {"config": published, "shapes": shapes, "damping": 1.0, "files": files_of(tokenizer)}


def embedder(recipe: dict[str, Any], pooling: str, dense_widths: tuple[int, ...] = ()) -> dict[str, Any]:
    """Makes a recipe one of sentence-transformers."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    modes = {f"pooling_mode_{mode}": mode == pooling for mode in ["cls_token", "mean_tokens", "lasttoken"]}
    files = recipe["files"]
    files["1_Pooling/config.json"] = {"word_embedding_dimension": WIDTH} | modes
    files["sentence_bert_config.json"] = {"max_seq_length": LONGEST_INPUT}
    for inputs, outputs in zip([WIDTH, *dense_widths], dense_widths, strict=False):
        path = f"{len(modules)}_Dense"
        modules.append((path, "Dense"))
        linear = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        files[f"{path}/config.json"] = {"in_features": inputs, "out_features": outputs} | linear
    files["modules.json"] = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(modules)
    ]
    return recipe


BERT = ENCODER | {"max_position_embeddings": WINDOW, "num_labels": 1}
ROBERTA = BERT | {"max_position_embeddings": WINDOW + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
GEMMA = COMMON | {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
GEMMA |= {"use_bidirectional_attention": True, "rms_norm_eps": 1e-6}
QWEN = COMMON | {"head_dim": 32}
MODELS: dict[str, Callable[[], dict[str, Any]]] = {
    "bert": lambda: embedder(make_recipe(transformers.BertModel, BERT, bert_tokenizer()), "mean_tokens"),
    "bert-reranker": lambda: make_recipe(transformers.BertForSequenceClassification, BERT, bert_tokenizer()),
    "xlm-roberta": lambda: embedder(
        make_recipe(transformers.XLMRobertaModel, ROBERTA, unigram_tokenizer()), "cls_token"
    ),
    "xlm-roberta-reranker": lambda: make_recipe(
        transformers.XLMRobertaForSequenceClassification, ROBERTA, unigram_tokenizer()
    ),
    "mpnet": lambda: embedder(make_recipe(transformers.MPNetModel, ROBERTA, mpnet_tokenizer()), "mean_tokens"),
    "embedding-gemma": lambda: embedder(
        make_recipe(transformers.Gemma3TextModel, GEMMA, byte_level_tokenizer([], "<|im_start|> $A <|im_end|>")),
        "mean_tokens",
        dense_widths=(128, 32),
    ),
    "qwen3-embedding": lambda: embedder(
        make_recipe(transformers.Qwen3Model, QWEN, byte_level_tokenizer([], "$A <|endoftext|>")), "lasttoken"
    ),
    "qwen3-reranker": lambda: make_recipe(
        transformers.Qwen3ForCausalLM, QWEN, byte_level_tokenizer(["yes", "no", "<think>", "</think>"], "$A")
    ),
}


def write_folder(recipe: dict[str, Any], folder: Path) -> None:
    tensors = stored_weights(recipe)
    for before, after in recipe.get("renamed", {}).items():
        tensors = {name.replace(before, after): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, settings in (recipe["files"] | {"config.json": recipe["config"]}).items():
        file = folder / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(settings))
        if "out_features" in settings:
            linear = torch.from_numpy(weight(name, [settings["out_features"], settings["in_features"]]))
            safetensors.torch.save_file({"linear.weight": linear}, file.with_name("model.safetensors"))


@torch.no_grad()
def ask_whether_it_fits(folder: str, document: str) -> float:
    """Qwen3-Reranker's score, by the steps on its model card."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    parts = [
        (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
            'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        ),
        (
            "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
            f"<Query>: {INPUTS['query']}\n<Document>: {document}"
        ),
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    ]
    tokens = [token for part in parts for token in tokenizer.encode(part).ids]
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0, -1]
    return float(logits[[tokenizer.token_to_id("yes"), tokenizer.token_to_id("no")]].softmax(0)[0])


def outputs(name: str, folder: str) -> list[list[float]]:
    """Each text's vector, or its score as a vector of one."""
    texts = INPUTS["texts"]
    if name == "qwen3-reranker":
        return [[ask_whether_it_fits(folder, text)] for text in texts]
    if name.endswith("reranker"):
        ranker = sentence_transformers.CrossEncoder(folder, max_length=WINDOW)
        return [[float(score)] for score in ranker.predict([(INPUTS["query"], text) for text in texts])]
    model = sentence_transformers.SentenceTransformer(folder)
    return [vector.tolist() for vector in model.encode(texts, batch_size=1, normalize_embeddings=True)]


def main(*names: str) -> None:
    FOLDER.mkdir(exist_ok=True)
    for name in names or MODELS:
        recipe = MODELS[name]()
        with tempfile.TemporaryDirectory() as folder:
            write_folder(recipe, Path(folder))
            recipe["outputs"] = [[round(value, 5) for value in vector] for vector in outputs(name, folder)]
        (FOLDER / f"{name}.json").write_text(json.dumps(recipe, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
