"""Tallow takes llama-server's flags, and builds the prompts and gives the answers that the real one does."""

import os
import re
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import ollama_files
import pytest
from harness import TALLOW, llama_server, serve

pytestmark = pytest.mark.skipif(
    "TALLOW_TEST_LLAMA_SERVER" not in os.environ, reason="TALLOW_TEST_LLAMA_SERVER must name the llama-server command"
)

EXACT = ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", "1", "-np", "1", "--no-warmup")
INFILL_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
REPOSITORY_TOKENS = ["<|repo_name|>", "<|file_sep|>"]
PROMPT = "the quick brown fox jumps over a lazy dog and then hides in the quiet woods"


def tiny_model(folder, more_tokens=()):
    model = ollama_files.llama3(seed=1, more_controls=more_tokens).with_tokenizer(pre="llama-bpe")
    replace(model, chat_template="{{ messages[0].content }}").write(folder / "model.gguf")
    return folder / "model.gguf"


@contextmanager
def both(model, *flags):
    """Tallow and llama-server, with one command line."""
    flags = (*EXACT, "-c", "512", *flags)
    with serve(model, *flags) as tallow, llama_server(os.environ["TALLOW_TEST_LLAMA_SERVER"], model, *flags) as peer:
        yield tallow, peer


def ask(servers, path, **fields):
    body = {"n_predict": 4, "temperature": 0, "cache_prompt": False} | fields
    return [server.timed(path, body)[1] for server in servers]


def assert_same(answers, *fields):
    ours, theirs = ({field: answer[field] for field in fields} for answer in answers)
    assert ours == theirs


def test_every_flag_in_its_help_works_or_is_ignored_or_is_refused_with_a_way_out():
    usage = subprocess.run(
        [os.environ["TALLOW_TEST_LLAMA_SERVER"], "--help"], capture_output=True, text=True, check=True
    )
    lines = re.findall(r"^(?:-{1,2}[a-zA-Z][\w.-]*,? +)+", usage.stdout, re.MULTILINE)
    flags = " ".join(lines).replace(",", " ").split()
    assert len(flags) > 300

    def is_unknown(flag):
        done = subprocess.run([TALLOW, "serve", flag, "1", "--help"], capture_output=True, text=True, check=False)
        return f"unexpected argument '{flag}'" in done.stderr or "has no flag" in done.stderr

    assert is_unknown("--no-such-flag") and is_unknown("-nsf")
    assert list(filter(is_unknown, flags)) == []


@pytest.mark.parametrize(
    ("tokens", "flags"),
    [
        (INFILL_TOKENS + REPOSITORY_TOKENS, ("-b", "64")),
        (INFILL_TOKENS, ("-b", "128", "--spm-infill", "-n", "20")),
        (INFILL_TOKENS + REPOSITORY_TOKENS, ("-c", "4096")),
    ],
)
def test_infill_builds_its_prompt(tmp_path, tokens, flags):
    long = "".join(f"line {number}\n" for number in range(70))
    snippets = [{"filename": "a.c", "text": "int a;\n"}, {"text": "int b;"}]
    with both(tiny_model(tmp_path, tokens), *flags) as servers:
        for fields in [
            {"input_prefix": "int ", "input_suffix": ""},
            {"input_prefix": "a <|fim_middle|>\n", "input_suffix": "}\n", "prompt": "  x =", "input_extra": snippets},
            {"input_prefix": long, "input_suffix": long, "prompt": "x", "input_extra": snippets},
            {"input_prefix": "a", "input_suffix": "b", "input_extra": [*snippets, {"text": long}], "n_predict": 9},
        ]:
            assert_same(ask(servers, "/infill", **fields), "prompt", "tokens_evaluated", "content")

        tallow, _ = servers
        count = len(tallow.timed("/tokenize", {"content": "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"})[1]["tokens"])
        expected = ask([tallow], "/completion", prompt="<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>")[0]["content"]
        openai = ask([tallow], "/v1/completions", prompt="a", suffix="b")[0]
        assert (openai["choices"][0]["text"], openai["usage"]["prompt_tokens"]) == (expected, 1 + count)
        options = {"temperature": 0, "num_predict": 4}
        ollama = ask([tallow], "/api/generate", model="model", prompt="a", suffix="b", stream=False, options=options)
        assert ollama[0]["response"] == expected
        assert ".Suffix" in tallow.timed("/api/show", {"model": "model"})[1]["template"]


def test_mixed_prompts_and_probabilities_after_sampling(tmp_path):
    with both(tiny_model(tmp_path)) as servers:
        for prompt in [[70, "the dog", 71], ["the", 70, "<|eot_id|>"]]:
            assert_same(ask(servers, "/completion", prompt=prompt), "prompt", "content", "has_new_line")
        sampling = {"temperature": 1.5, "top_k": 4, "top_p": 1, "min_p": 0, "n_probs": 10, "n_predict": 1}
        answers = ask(servers, "/completion", prompt=PROMPT, post_sampling_probs=True, **sampling)
        ours, theirs = (
            {top["id"]: top["prob"] for top in each["completion_probabilities"][0]["top_probs"]} for each in answers
        )
        assert len(theirs) == 4 and ours == pytest.approx(theirs, abs=0.002)
        with pytest.raises(RuntimeError, match="400.*no tokens for fill-in-the-middle"):
            ask(servers[:1], "/infill", input_prefix="a", input_suffix="b")


@pytest.mark.parametrize(
    "flags",
    [
        "--rope-freq-base 300",
        "--rope_freq_scale 0.25",
        "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32",
        "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 256 --yarn-beta-fast 8 --yarn-beta-slow 2",
        "--override-kv llama.attention.layer_norm_rms_epsilon=float:0.5",
    ],
)
def test_overrides_change_the_logprobs_as_they_do_there(tmp_path, flags):
    def logprobs(server):
        (answer,) = ask([server], "/completion", prompt=PROMPT, n_predict=1, n_probs=1000)
        return {top["id"]: top["logprob"] for top in answer["completion_probabilities"][0]["top_logprobs"]}

    model = tiny_model(tmp_path)
    with both(model, *flags.split()) as (tallow, peer), serve(model) as plain:
        assert logprobs(tallow) == pytest.approx(logprobs(peer), abs=0.02)
        assert logprobs(plain) != pytest.approx(logprobs(peer), abs=0.1)


@pytest.mark.parametrize("pooling", ["mean", "last", "cls"])
def test_pooling_makes_an_embedder_of_any_model(tmp_path, pooling):
    with both(tiny_model(tmp_path), "--embedding", "--pooling", pooling) as servers:
        ours, theirs = ask(servers, "/embedding", content=["hello", PROMPT, ["the", 70, "dog"]])
        for item, expected in zip(ours, theirs, strict=True):
            assert item == {
                "index": expected["index"],
                "embedding": [pytest.approx(expected["embedding"][0], abs=0.002)],
            }
