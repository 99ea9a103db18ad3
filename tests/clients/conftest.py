"""Checks with the official clients, against a release build.

pip install -r .ci/requirements.txt
cargo build --release && pytest tests/clients

TALLOW names another binary, and TALLOW_TEST_SMOLLM2 a folder to use in place of the hub's SmolLM2-135M-Instruct.
"""

import os
import tempfile
from contextlib import contextmanager

import pytest
from harness import serve

MODEL = os.environ.get("TALLOW_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
QUESTION, ANSWER = "What is the capital of Japan?", "The capital of Japan is Tokyo."

# A proxy from the environment must not get the requests for loopback.
os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY"))]))
# Nothing listens there, so no test can reach the real registry.
os.environ["TALLOW_REGISTRY"] = "http://127.0.0.1:9"


@contextmanager
def serving(model, *flags):
    """A server whose model is called `smol`, with a window of 512 and greedy by default."""
    with tempfile.TemporaryDirectory() as home:
        stores = {"TALLOW_HOME": home, "OLLAMA_MODELS": home}
        with serve(model, "-c", "512", "--temp", "0", *flags, alias="smol", environment=stores) as server:
            yield server


@pytest.fixture(scope="session")
def url():
    with serving(MODEL) as server:
        yield server.url
