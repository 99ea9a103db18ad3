"""The real `ollama` program, which TALLOW_TEST_OLLAMA names: as a server to compare with, and as a client."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
from harness import Server, free_port

needs_ollama = pytest.mark.skipif(
    "TALLOW_TEST_OLLAMA" not in os.environ, reason="TALLOW_TEST_OLLAMA must name the ollama command"
)


def environment(port, home):
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    return os.environ | own | {"HOME": str(home)}


def command(server, home, *args, check=True):
    """Runs `ollama` against a server of either kind, with `home` as its home and working folder."""
    line = [os.environ["TALLOW_TEST_OLLAMA"], *map(str, args)]
    env = environment(server.port, home)
    done = subprocess.run(
        line, env=env, cwd=home, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0 or not check, done.stderr
    return done


@contextmanager
def serve(home):
    """`ollama serve` on loopback. Its store is `models` in `home`, and its log `ollama.log`."""
    port = free_port()
    line = [os.environ["TALLOW_TEST_OLLAMA"], "serve"]
    with (home / "ollama.log").open("w") as log:
        process = subprocess.Popen(line, env=environment(port, home), stdout=log, stderr=log)
        try:
            server = Server(process.pid, port)
            while not answers(server):
                assert process.poll() is None, (home / "ollama.log").read_text()
                time.sleep(0.05)
            yield server
        finally:
            # Unlike a kill, this has it end its runners too.
            process.terminate()
            process.wait()


def answers(server):
    with suppress(ConnectionError):
        return bool(server.timed("/api/version"))
    return False
