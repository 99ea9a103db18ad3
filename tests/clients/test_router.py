"""Two workers behind smg, started as docs/operations.md says."""

import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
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


@contextmanager
def routed(folder, *flags):
    """A client of the router, and its two workers."""
    port, hosts = free_port(), ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1"]
    with serving(MODEL, "-t", "1", *flags) as first, serving(MODEL, "-t", "1", *flags) as second:
        ports = ["--port", str(port), "--prometheus-port", str(free_port())]
        command = ["smg", "launch", *FLAGS.split(), "--worker-urls", first.url, second.url, *hosts, *ports]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as router:
            try:
                client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
                wait_for(client, router)
                yield client, [first, second]
            finally:
                router.kill()


def metric(worker, name):
    with urllib.request.urlopen(f"{worker.url}/metrics") as response:
        return float(re.search(rf"^{name} (.*)", response.read().decode(), re.MULTILINE)[1])


def kill_busier(workers):
    """Kills the busier worker once it has written its pages, so that some conversation has to move. Returns the other."""
    other, busier = sorted(workers, key=lambda worker: metric(worker, "llamacpp:prompt_tokens_total"))
    while metric(busier, "tallow_disk_cache_backlog"):
        time.sleep(0.01)
    busier.process.kill()
    busier.process.wait()
    return other


def test_later_turns_hit_the_cache_and_a_dead_workers_share_moves_to_the_other(tmp_path):
    with routed(tmp_path) as (client, workers):
        before = [converse(client, topic) for topic in TOPICS]
        for turns in before:
            assert turns[1][2] >= turns[0][1] and turns[2][2] >= turns[1][1]
        kill_busier(workers)
        after = [converse(client, topic) for topic in TOPICS]
        assert [[turn[0] for turn in turns] for turns in after] == [[turn[0] for turn in one] for one in before]


def test_with_a_shared_folder_a_dead_workers_conversation_is_a_hit_on_the_other(tmp_path):
    with routed(tmp_path, "--cache-dir", str(tmp_path / "cache")) as (client, workers):
        messages = [{"role": "system", "content": TOPICS[1] * 50}, {"role": "user", "content": "What is this about?"}]
        first = client.chat.completions.create(model="smol", messages=messages, max_tokens=8)
        survivor = kill_busier(workers)
        assert metric(survivor, "llamacpp:prompt_tokens_total") < 32
        messages += [{"role": "assistant", "content": first.choices[0].message.content}]
        messages += [{"role": "user", "content": "Say more."}]
        second = client.chat.completions.create(model="smol", messages=messages, max_tokens=8)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 32 * 32 > 128
        assert metric(survivor, "tallow_disk_cache_hits_total") == 1
