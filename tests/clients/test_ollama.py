"""The official `ollama` client, and the real `ollama` command, which TALLOW_TEST_OLLAMA names."""

import os
import re
import subprocess

import ollama
import pytest
from conftest import ANSWER, QUESTION

ASK = {
    "model": "smol",
    "messages": [{"role": "user", "content": QUESTION}],
    "options": {"temperature": 0, "num_gpu": 9},
}


@pytest.fixture(scope="module")
def client(url):
    return ollama.Client(url)


def test_a_chat_counts_its_whole_prompt_also_when_cached(client):
    for _ in range(2):
        reply = client.chat(**ASK, logprobs=True, top_logprobs=2)
        assert (reply.message.content, reply.done_reason, reply.prompt_eval_count, reply.eval_count) == (
            ANSWER,
            "stop",
            37,
            8,
        )
        assert "".join(entry.token for entry in reply.logprobs) == ANSWER


def test_a_streamed_chat_ends_with_its_counts(client):
    *parts, last = client.chat(**ASK, stream=True)
    assert ("".join(part.message.content for part in parts), any(part.done for part in parts)) == (ANSWER, False)
    assert (last.done, last.eval_count, last.total_duration > last.eval_duration) == (True, 8, True)


def test_generate_takes_a_system_message_raw_text_and_a_context(client):
    options = {"temperature": 0, "num_predict": 5}
    raw = client.generate("smol", "1, 2, 3, 4,", raw=True, options=options, stream=True)
    assert "".join(part.response for part in raw) == " 5, 6"
    first = client.generate("smol", "Hi", system="Be brief.", options=options)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert first.response == client.chat("smol", messages, options=options).message.content
    assert client.generate("smol", "And?", context=first.context, options=options).context[:12] == first.context[:12]


def test_models_are_listed_shown_copied_and_deleted(client):
    assert client.generate("smol").done_reason == "load"
    assert [(model.model, model.details.family) for model in client.list().models] == [("smol:latest", "llama")]
    assert [(model.model, model.context_length) for model in client.ps().models] == [("smol:latest", 512)]
    assert client.show("smol").modelinfo["general.parameter_count"] == 134_515_008
    assert client.copy("smol", "twin").status == "success"
    assert client.chat(**ASK | {"model": "twin"}).message.content == ANSWER
    assert client.delete("twin").status == "success"


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_the_clients_own(client, stream):
    for call, status, words in [
        (lambda: client.chat("absent", ASK["messages"], stream=stream), 404, "not found"),
        (lambda: client.chat("smol", [{"role": "user", "content": "a " * 600}], stream=stream), 400, "512"),
        (lambda: client.pull("../llama3.2", stream=stream), 400, "name"),
    ]:
        with pytest.raises(ollama.ResponseError, match=words) as raised:
            list(call())
        assert raised.value.status_code == status


@pytest.mark.skipif("TALLOW_TEST_OLLAMA" not in os.environ, reason="TALLOW_TEST_OLLAMA must name the ollama command")
def test_the_real_command_lists_shows_runs_and_stops(url, tmp_path):
    def command(*args):
        env = os.environ | {"OLLAMA_HOST": url, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
        line = [os.environ["TALLOW_TEST_OLLAMA"], *args]
        return subprocess.run(
            line, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True
        ).stdout

    assert "smol:latest" in command("list")
    assert re.search(
        r"architecture +llama.*context length +8192.*quantization +Q8_0", command("show", "smol"), re.DOTALL
    )
    assert command("run", "smol", QUESTION).strip() == ANSWER
    assert re.search(r"smol:latest .*100% CPU +512 +Forever", command("ps"))
    command("stop", "smol")
    assert "smol" not in command("ps")
