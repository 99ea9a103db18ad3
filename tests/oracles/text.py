#!/usr/bin/env python3
"""Ask the reference implementations about real vocabularies and templates, and write OUT/cases.json.

pip install transformers jinja2 gguf
tests/oracles/text.py [--vocabularies FOLDER] [--templates FOLDER] LLAMA_TOKENIZE OUT [MODEL...]
TALLOW_TEXT_CASES=OUT/cases.json cargo test --release -p tallow-models --lib text::tests::oracles -- --ignored

The vocabularies are llama.cpp's ggml-vocab-*.gguf files with their .inp and .out, and the templates are *templates/*.jinja.
Without them, there are only the made-up vocabularies that check each way of splitting text.
A MODEL is a GGUF file, checked against llama-tokenize, or a transformers folder, checked against its tokenizer.json.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
from pathlib import Path
from typing import Any

import gguf
import jinja2
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

PRE_TABLE = Path(__file__).parents[2] / "models/src/text/tokenizer/pre.rs"
ATOMS = [
    *"   \n\n\t\u00a0\u3000abAZéÉЖжΩß中文のカ한اक्ิ123½٣²'.,!?/\\$+<=>^~|`_-()\"。，！…“€©🦙\u200d\u0301",
    *["  ", "    ", "\r\n", " the", "The", "HTTP", "camelCase", "4567", "1000000", "'s", "'LL", "'Re", "'ve", "कि"],
]
MARKERS = ["<s>", "</s>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|user|>", "<｜end▁of▁sentence｜>"]
CONTENTS = ["Hi", " spaced \n", "", "é🦙 \"<b>\" & '{{ x }}' \\", "<think>\nhm\n</think>\n\nSo", "/no_think </s><s>"]
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
SHAPES = ["u", "su", "ua", "suau", "uauau", "suu", "uaau", "ssu", "uasu", "suasu", "uatu", "uatt", "au", "s"]

Case = dict[str, Any]
Turns = list[tuple[str, str]]


def awkward(atoms: list[str], count: int) -> str:
    return "".join(random.Random(count).choices(atoms, k=count))


def published(model: Path) -> Case:
    texts = Path(f"{model}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    ids = [[int(word) for word in line.split()] for line in Path(f"{model}.out").read_text().splitlines()]
    return {"model": str(model), "parse_special": False, "texts": list(zip(texts, ids, strict=True))}


def by_llama(program: Path, model: Path, text: str) -> Case:
    command = [str(program), "-m", str(model), "--stdin", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    ids = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    return {"model": str(model), "parse_special": True, "texts": [(text, ids)]}


def by_tokenizers(folder: Path, text: str) -> Case:
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    return {"model": str(folder), "parse_special": True, "texts": [(text, ids)]}


def revealing_vocabulary(path: Path, pre: str, text: str) -> Path:
    """Any two bytes that meet in `text` can merge, so a wrong word boundary shows. "The" is reached by no merge."""
    letters = bytes_to_unicode()
    pairs = sorted({(letters[a], letters[b]) for a, b in itertools.pairwise(text.encode())})
    random.Random(0).shuffle(pairs)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([*letters.values(), *(a + b for a, b in pairs), "The", "<|endoftext|>"])
    writer.add_token_types([1] * (257 + len(pairs)) + [3])
    writer.add_token_merges([f"{a} {b}" for a, b in pairs])
    writer.add_bos_token_id(257 + len(pairs))
    writer.add_eos_token_id(257 + len(pairs))
    return finish(writer, path)


def gemma4_vocabulary(path: Path, text: str) -> Path:
    """Characters that merge at random, over the bytes that the rarest ones fall back to."""
    text = text.replace(" ", "▁").replace("🦙", "")
    pairs = sorted(set(itertools.pairwise(text)))
    random.Random(0).shuffle(pairs)
    pieces = [*sorted(set(text)), *(a + b for a, b in pairs)]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list(["<pad>", "<eos>", "<bos>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])
    writer.add_token_types([3] * 3 + [6] * 256 + [1] * len(pieces))
    # The real vocabulary joins a line break to nothing but another.
    writer.add_token_merges([f"{a} {b}" for a, b in pairs if (a == "\n") == (b == "\n")])
    writer.add_add_space_prefix(False)
    return finish(writer, path)


def finish(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def pre_names() -> list[str]:
    names = re.findall(r'"([^"]+)"', "".join(re.findall(r"pre\(\s*&\[(.*?)\]", PRE_TABLE.read_text(), re.DOTALL)))
    assert "llama-bpe" in names, f"no table in {PRE_TABLE}"
    return names


def merged(turns: Turns, keep_systems: int) -> Turns:
    """The conversation with only `keep_systems` leading turns left as system messages, and neighbours merged."""
    turns = [
        ("user" if role == "system" and at >= keep_systems else role, text) for at, (role, text) in enumerate(turns)
    ]
    result: Turns = []
    for role, group in itertools.groupby(turns, lambda turn: turn[0]):
        texts = [text for _, text in group]
        result += [(role, text) for text in (["\n\n".join(texts)] if role in ("user", "assistant") else texts)]
    return result


def keeps_every_text(tokenizer: Any, template: str, turns: Turns, flags: dict[str, bool]) -> bool:
    """Whether the template renders each message of a conversation with this shape."""
    messages = [{"role": role, "content": text.strip() and f"tag{at}."} for at, (role, text) in enumerate(turns)]
    prompt = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **flags)
    return all(message["content"] in prompt for message in messages)


def chat_case(tokenizer: Any, template: str, turns: Turns, ending: str) -> Case:
    flags = {"add_generation_prompt": ending == "new", "continue_final_message": ending == "open"}
    for shape in [turns, merged(turns, len(turns)), merged(turns, 1), merged(turns, 0)]:
        messages = [{"role": role, "content": text} for role, text in shape]
        try:
            expected = {"Ok": tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **flags)}
            if keeps_every_text(tokenizer, template, shape, flags):
                break
            expected = {"Err": "it leaves out a message"}
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            refused = type(error) is jinja2.TemplateError
            expected = {"Err": str(error) if refused else ""}
            if not refused:
                break
    return {
        "messages": turns,
        "add_generation_prompt": ending == "new",
        "continue_last": ending == "open",
        "expected": expected,
        "repaired": shape != turns,
    }


def tool_loop(tokenizer: Any, template: str) -> str | None:
    """The prompt after three turns of calls, as `real_templates_spell_a_tool_loop` has them. None without tools."""
    is_harmony = "<|channel|>" in template
    is_deepseek = "｜tool" in template
    if "tool_calls" not in template or "```json" in template or not ("tools" in template or is_deepseek):
        return None
    if is_deepseek or ".append(" in template:
        # The first needs a system message that only Tallow writes. transformers lets no template change a list.
        return ""
    schema = {"type": "object", "properties": {"city": {"type": "string", "description": "é"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": schema}}]
    messages: list[Case] = [{"role": "user", "content": "Hi"}]
    turns = [[0], [1], [2], [3]] if "ipython" in template or is_harmony else [[0], [1, 2], [3]]
    for turn in turns:
        ids = {index: f"call{index:05}" if "[TOOL_CALLS]" in template else f"toolu_{index}" for index in turn}
        functions = {index: {"name": "weather", "arguments": {"city": f"c{index}"}} for index in turn}
        calls = [{"id": ids[index], "type": "function", "function": functions[index]} for index in turn]
        # Where one message's calls become several turns, the first of those has its reasoning.
        reasoning = {} if turn == [2] else {"thinking" if is_harmony else "reasoning_content": "Hm."}
        messages.append({"role": "assistant", "content": "", **reasoning, "tool_calls": calls})
        messages += [{"role": "tool", "content": f"r{i}", "tool_call_id": ids[i], "name": "weather"} for i in turn]
    flags = {"tokenize": False, "add_generation_prompt": True}
    return str(tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, **flags))


def template_cases(templates: list[Path], folder: Path) -> list[Case]:
    model = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    chats = [
        ([(ROLES[initial], CONTENTS[(first + at) % len(CONTENTS)]) for at, initial in enumerate(shape)], ending)
        for shape in SHAPES
        for first in range(len(CONTENTS))
        for ending in ["new", "closed", *(["open"] if shape.endswith("a") else [])]
    ]
    return [
        {
            "model": str(folder),
            "template": str(path),
            "tool_loop": tool_loop(tokenizer, path.read_text()),
            "chats": [chat_case(tokenizer, path.read_text(), turns, ending) for turns, ending in chats],
        }
        for path in templates
    ]


def files_in(folder: Path | None, pattern: str) -> list[Path]:
    if folder is None:
        return []
    files = sorted(folder.glob(pattern))
    assert files, f"{folder} has no {pattern}"
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["--vocabularies", "--templates", "llama_tokenize", "out"]:
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("models", type=lambda path: Path(path).resolve(), nargs="*")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    vocabularies = files_in(args.vocabularies, "*.gguf")
    templates = files_in(args.templates, "*templates/*.jinja")

    plain, marked = awkward(ATOMS, 10_000), awkward(ATOMS + MARKERS, 5_000)
    cases = [published(model) for model in vocabularies]
    for model in vocabularies + args.models:
        cases.append(by_tokenizers(model, marked) if model.is_dir() else by_llama(args.llama_tokenize, model, marked))
    for pre in pre_names():
        cases.append(by_llama(args.llama_tokenize, revealing_vocabulary(args.out / f"{pre}.gguf", pre, plain), plain))
    cases.append(by_llama(args.llama_tokenize, gemma4_vocabulary(args.out / "gemma4.gguf", plain), plain))
    everything = {"tokenizers": cases, "templates": template_cases(templates, args.out / "tokenizer")}
    (args.out / "cases.json").write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
