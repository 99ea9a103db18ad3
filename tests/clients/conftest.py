"""Checks with the official clients, against a release build.

pip install -r .ci/requirements.txt
cargo build --release && pytest tests/clients

TALLOW names another binary.
"""

import os
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

BINARY = os.environ.get("TALLOW", Path(__file__).parents[2] / "target" / "release" / "tallow")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."

# A proxy from the environment must not get the requests for loopback.
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY"))]))


def is_healthy(url):
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=60):
            return True
    except urllib.error.HTTPError as error:
        assert error.code == 503
        return False


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    """The address of a server whose model is called `smol`, with a window of 512 and greedy by default."""
    log = tmp_path_factory.mktemp("tallow") / "log"
    with log.open("w") as sink:
        command = [
            BINARY,
            "serve",
            "-m",
            MODEL,
            "--alias",
            "smol",
            "--quant",
            "f16",
            "-c",
            "512",
            "--temp",
            "0",
            "--port",
            "0",
        ]
        stores = {"TALLOW_HOME": str(log.parent), "OLLAMA_MODELS": str(log.parent)}
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=sink, env=os.environ | stores)
    try:
        address = ""
        while not (address and is_healthy(address)):
            time.sleep(0.05)
            assert server.poll() is None, log.read_text()
            address = log.read_text().partition("listening on ")[2].partition("\n")[0]
        yield address
    finally:
        server.kill()
        server.wait()
