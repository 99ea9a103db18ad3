"""Checks with the official clients, against a release build.

pip install -r .ci/requirements.txt
cargo build --release && pytest tests/clients

TALLOW names another binary, and TALLOW_TEST_SMOLLM2 a folder to use in place of the hub's SmolLM2-135M-Instruct.
"""

import os
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

BINARY = os.environ.get("TALLOW", Path(__file__).parents[2] / "target" / "release" / "tallow")
MODEL = os.environ.get("TALLOW_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
QUESTION, ANSWER = "What is the capital of Japan?", "The capital of Japan is Tokyo."

# A proxy from the environment must not get the requests for loopback.
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY"))]))


def is_healthy(url):
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=60):
            return True
    except urllib.error.HTTPError as error:
        assert error.code == 503
        return False


@contextmanager
def serving(model, *flags):
    """A server whose model is called `smol`, with a window of 512 and greedy by default."""
    with tempfile.TemporaryDirectory() as home, (log := Path(home, "log")).open("w") as sink:
        command = [BINARY, "serve", "-m", model, "--alias", "smol", "-c", "512", "--temp", "0", "--port", "0", *flags]
        stores = {"TALLOW_HOME": home, "OLLAMA_MODELS": home}
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=sink, env=os.environ | stores)
        try:
            address = ""
            while not (address and is_healthy(address)):
                time.sleep(0.05)
                assert server.poll() is None, log.read_text()
                address = log.read_text().partition("listening on ")[2].partition("\n")[0]
            yield SimpleNamespace(url=address, process=server, log=log)
        finally:
            server.kill()
            server.wait()


@pytest.fixture(scope="session")
def url():
    with serving(MODEL) as server:
        yield server.url
