"""Two workers behind smg, started as docs/operations.md says."""

import subprocess
import sys
import time
from pathlib import Path

import openai
from conftest import MODEL, serving

sys.path.append(str(Path(__file__).parents[1] / "bench"))
from harness import free_port

FLAGS = "--policy cache_aware --balance-abs-threshold 4 --disable-tokenizer-autoload"
TOPICS = ["Cats purr. ", "Rivers flow downhill. ", "7 is prime. ", "Bread needs yeast. "]


def converse(client, topic):
    """Each turn's answer, the tokens of its prompt, and those of them that were cached."""
    messages, turns = [{"role": "system", "content": topic * 20}], []
    for question in ["What is this about?", "Say more.", "Why?"]:
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(model="smol", messages=messages, max_tokens=8)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        usage = reply.usage
        turns.append((messages[-1]["content"], usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens))
    return turns


def wait_for(client, router):
    for _ in range(600):
        assert router.poll() is None
        try:
            return client.completions.create(model="smol", prompt="Hi", max_tokens=1)
        except openai.APIError:
            time.sleep(0.1)
    raise AssertionError("the router never found its workers")


def test_later_turns_hit_the_cache_and_a_dead_workers_share_moves_to_the_other(tmp_path):
    port, hosts = free_port(), ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1"]
    with serving(MODEL, "-t", "1") as first, serving(MODEL, "-t", "1") as second:
        ports = ["--port", str(port), "--prometheus-port", str(free_port())]
        command = ["smg", "launch", *FLAGS.split(), "--worker-urls", first.url, second.url, *hosts, *ports]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as router:
            try:
                client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
                wait_for(client, router)
                before = [converse(client, topic) for topic in TOPICS]
                for turns in before:
                    assert turns[1][2] >= turns[0][1] and turns[2][2] >= turns[1][1]
                # The busier one, so that some conversation has to move.
                busier = max([first, second], key=lambda worker: worker.log.read_text().count("answered"))
                busier.process.kill()
                busier.process.wait()
                after = [converse(client, topic) for topic in TOPICS]
                assert [[turn[0] for turn in turns] for turns in after] == [[turn[0] for turn in one] for one in before]
            finally:
                router.kill()
