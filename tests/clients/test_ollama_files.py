"""Tallow runs GGUF files in the forms that Ollama publishes, and answers as the real Ollama does."""

import base64
import struct
import zlib
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import ollama_files
import pytest
import real_ollama
from harness import serve

pytestmark = real_ollama.needs_ollama

# The most that a log probability may differ by. In Ollama's answers, the best token leads by more than this.
TOLERANCE = 0.02
CANDIDATES = 5
OPTIONS = {"temperature": 0, "repeat_penalty": 1, "num_predict": 6, "num_ctx": 512, "num_thread": 1}
PROMPT = "the quick brown fox jumps over a lazy dog and then hides in the quiet woods"


class Comparison:
    """One model in both servers."""

    def __init__(self, ollama, tallow):
        self.ollama = ollama
        self.tallow = tallow

    def check(self, path, **fields):
        """Asks both servers the same, requires the same answer, and returns Ollama's."""
        request = {"model": "model", "stream": False, "options": OPTIONS, "logprobs": True} | fields
        _, expected = self.ollama.timed(path, request | {"top_logprobs": CANDIDATES})
        # Tallow lists more candidates, since the last of Ollama's may be all but tied with the next.
        _, answer = self.tallow.timed(path, request | {"top_logprobs": 2 * CANDIDATES})
        for field in ["prompt_eval_count", "response", "message", "done_reason"]:
            assert answer.get(field) == expected.get(field), field
        # Ollama lists no step for a token that ends the answer.
        expected_steps = expected.get("logprobs", [])
        steps = answer.get("logprobs", [])[: len(expected_steps)]
        for step, expected_step in zip(steps, expected_steps, strict=True):
            assert step["token"] == expected_step["token"]
            assert step["logprob"] == pytest.approx(expected_step["logprob"], abs=TOLERANCE)
            candidates = {entry["token"]: entry["logprob"] for entry in step["top_logprobs"]}
            for entry in expected_step["top_logprobs"]:
                assert candidates.get(entry["token"]) == pytest.approx(entry["logprob"], abs=TOLERANCE)
        return expected

    def check_text(self, prompt):
        """Like `check`, for a raw prompt that the model continues for as long as it may."""
        expected = self.check("/api/generate", prompt=prompt, raw=True)
        assert len(expected["logprobs"]) == OPTIONS["num_predict"]
        return expected["response"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # With flash attention, Ollama's rounding errors are about three times as large.
        patch.setenv("OLLAMA_FLASH_ATTENTION", "0")
        with real_ollama.serve(tmp_path_factory.mktemp("ollama")) as server:
            yield server


@pytest.fixture
def both(ollama, tmp_path):
    """Loads a model into both servers.

    Later releases of Ollama repair some headers that the release under test takes as they are. For those, `repaired`
    is the same model with the repair made, and Ollama gets that.
    """

    @contextmanager
    def load(model, repaired=None, template="{{ .Prompt }}"):
        path = tmp_path / "model.gguf"
        model.write(path)
        ollamas_path = path
        if repaired:
            ollamas_path = tmp_path / "repaired.gguf"
            repaired.write(ollamas_path)
        (tmp_path / "Modelfile").write_text(f'FROM {ollamas_path}\nTEMPLATE """{template}"""\n')
        real_ollama.command(ollama, tmp_path, "create", "model")
        stores = {"TALLOW_HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path)}
        try:
            with serve(path, "-c", OPTIONS["num_ctx"], "--threads", 1, environment=stores) as tallow:
                yield Comparison(ollama, tallow)
        finally:
            ollama.timed("/api/generate", {"model": "model", "keep_alive": 0})

    return load


def png(pixels):
    """An array of RGB rows as a PNG file, in Base64."""
    height, width, _ = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    file = b"\x89PNG\r\n\x1a\n"
    for kind, body in [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]:
        file += struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return base64.b64encode(file).decode()


def test_gemma3_1b_has_no_soft_cap_whatever_it_says_and_no_rope_scale(both):
    settings = {"final_logit_softcapping": 30.0, "rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}
    model = ollama_files.gemma3(layers=26, context_length=32_768, seed=1).with_settings(settings)
    with both(model) as servers:
        servers.check_text(PROMPT)


# Ollama goes by the number of layers. Its first converter gave these models a context length of 8192.
@pytest.mark.parametrize("context_length", [131_072, 8192])
def test_gemma3_4b_scales_rope_by_8_without_saying_so(both, context_length):
    with both(ollama_files.gemma3(layers=34, context_length=context_length, seed=1)) as servers:
        servers.check_text(PROMPT)


def test_gemma3_takes_rope_bases_from_its_global_and_local_keys(both):
    settings = {"rope.global.freq_base": 300.0, "rope.local.freq_base": 50.0}
    model = ollama_files.gemma3(layers=6, context_length=32_768, seed=1).with_settings(settings)
    with both(model, repaired=model.with_settings({"rope.freq_base": 300.0})) as servers:
        servers.check_text(PROMPT)


def test_gemma3_takes_its_sliding_layers_from_a_list(both):
    # Without the list, the sixth layer would be a full one too.
    settings = {"attention.sliding_window_pattern": [True] * 11 + [False]}
    model = ollama_files.gemma3(layers=12, context_length=32_768, seed=1).with_settings(settings)
    with both(model) as servers:
        servers.check_text(PROMPT)


def test_gemma3_puts_no_space_before_a_prompt_or_after_a_turn_marker(both):
    with both(ollama_files.gemma3(layers=2, context_length=32_768, seed=1)) as servers:
        servers.check_text("hello")
        servers.check_text("<start_of_turn>user\nCafé<end_of_turn>\n<start_of_turn>model\n")


def test_gemma3_reads_a_token_that_has_no_embedding_as_plain_text(both):
    model = ollama_files.gemma3(layers=2, context_length=32_768, seed=1)
    embedded = {key: model.tokenizer[key][:-1] for key in ["tokens", "scores", "token_type"]}
    with both(model, repaired=model.with_tokenizer(**embedded)) as servers:
        servers.check_text("what is <image_soft_token> for")


def test_gemma3_chats_without_a_chat_template_in_its_file(both):
    # Ollama keeps a Go template beside the file.
    template = "<start_of_turn>user\n{{ .Prompt }}<end_of_turn>\n<start_of_turn>model\n"
    with both(ollama_files.gemma3(layers=2, context_length=32_768, seed=1), template=template) as servers:
        servers.check("/api/chat", messages=[{"role": "user", "content": "Café"}])


def test_gemma3_sees_an_image_with_the_encoder_in_its_own_file(both):
    # The image has the encoder's size, because the two servers resize differently.
    colours = np.random.default_rng(0).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    square = ollama_files.IMAGE_SIDE // 4
    pixels = colours.repeat(square, axis=0).repeat(square, axis=1)
    message = {"role": "user", "content": "what is this", "images": [png(pixels)]}
    # No line break comes before the image. Tallow would tokenize it together with the two that open an image, as
    # transformers does, and Ollama would not.
    go_template = "<start_of_turn>{{ .Prompt }}<end_of_turn>"
    jinja_template = "{{ bos_token }}<start_of_turn>{{ messages[0].content }}<end_of_turn>"
    model = replace(ollama_files.gemma3_with_vision(seed=1), chat_template=jinja_template)
    with both(model, template=go_template) as servers:
        expected = servers.check("/api/chat", messages=[message])
    assert expected["prompt_eval_count"] > 256
    assert len(expected["logprobs"]) == OPTIONS["num_predict"]


def test_gemma4_merges_by_rank_and_takes_normal_tokens_spelled_like_bytes_for_bytes(both):
    model = ollama_files.gemma4(seed=2)
    with both(model, repaired=model.with_tokenizer(add_bos_token=True)) as servers:
        answers = servers.check_text(PROMPT) + servers.check_text("<|turn>user\nCafé costs 3 €<turn|>\n")
    assert any(letter.isupper() for letter in answers), "the model wrote no byte token"


def test_gemma4_finds_the_experts_scale_under_the_routers_name(both):
    model = ollama_files.gemma4(seed=1, experts_scale="ffn_gate_inp.per_expert_scale")
    with both(model, repaired=model.with_tokenizer(add_bos_token=True)) as servers:
        servers.check_text(PROMPT)


@pytest.mark.parametrize("pre", [None, "default"])
def test_llama3_that_names_no_pre_tokenizer_splits_and_stops_like_llama3(both, pre):
    model = ollama_files.llama3(seed=2).with_tokenizer(pre=pre)
    with both(model, repaired=model.with_tokenizer(pre="llama-bpe")) as servers:
        servers.check_text("<|start_header_id|>user<|end_header_id|>it'S f(a) or 1234.\nso")
        ended = servers.check("/api/generate", prompt=f"goodbye{ollama_files.LAST_WORD}", raw=True)
    assert (ended["response"], ended["done_reason"]) == ("", "stop")


def test_qwen35_runs_with_a_list_of_kv_heads_three_rope_sections_and_a_bare_ssm_dt(both):
    with both(ollama_files.qwen35(seed=2)) as servers:
        servers.check_text(PROMPT)
