"""What the benchmarks and the client tests share: a `tallow serve` process, and a client for it."""

import http.client
import json
import os
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
TALLOW = os.environ.get("TALLOW", str(ROOT / "target" / "release" / "tallow"))
# For timing decode itself.
NO_SPECULATION = ("--spec-type", "none")


def tokens(count: int) -> list[int]:
    """Random ordinary tokens, which no cache has."""
    return [random.randrange(100, 30000) for _ in range(count)]


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def free_port() -> int:
    """For a peer, which cannot be told to pick its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Server:
    def __init__(self, pid: int, port: int) -> None:
        self.pid, self.port = pid, port

    @contextmanager
    def open(
        self, path: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)) as connection:
            text = None if body is None else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, text, headers or {})
            yield connection.getresponse()

    def timed(self, path: str, body: Any = None) -> tuple[float, Any]:
        """The seconds that a request takes, as its client sees them, and its answer."""
        start = time.perf_counter()
        with self.open(path, body) as response:
            text = response.read()
        seconds = time.perf_counter() - start
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {text!r}")
        return seconds, json.loads(text) if text.startswith((b"{", b"[")) else text

    def complete(self, prompt: Any, count: int, **fields: Any) -> tuple[float, Any]:
        body = {"prompt": prompt, "n_predict": count, "ignore_eos": True, "temperature": 0}
        return self.timed("/completion", body | fields)

    def is_ready(self) -> bool:
        with self.open("/health") as response:
            return response.status == 200

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Tallow(Server):
    """A running `tallow serve`."""

    def __init__(self, process: subprocess.Popen[bytes], url: str, log: Path) -> None:
        super().__init__(process.pid, int(url.rpartition(":")[2]))
        self.process = process
        self.url = url
        self.log = log


@contextmanager
def serve(
    model: Path | str,
    *flags: object,
    binary: str = TALLOW,
    alias: str = "model",
    environment: dict[str, str] | None = None,
) -> Iterator[Tallow]:
    """A server on a free loopback port, once its model is loaded. `environment` is added to this process's own."""
    command = [binary, "serve", "-m", str(model), "--alias", alias, "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile("w") as sink:
        log = Path(sink.name)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=sink, env=os.environ | (environment or {}))
        try:
            while True:
                if process.poll() is not None:
                    raise RuntimeError(log.read_text())
                url, line_end, _ = log.read_text().partition("listening on ")[2].partition("\n")
                if line_end and (server := Tallow(process, url, log)).is_ready():
                    break
                time.sleep(0.01)
            yield server
        finally:
            process.kill()
            process.wait()


@contextmanager
def llama_server(binary: str, model: Path, *flags: str) -> Iterator[Server]:
    """Like `serve`, for llama.cpp's server."""
    port = free_port()
    command = [binary, "-m", str(model), "--host", "127.0.0.1", "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server, ready = Server(process.pid, port), False
            while not ready:
                if process.poll() is not None:
                    raise SystemExit(f"llama-server cannot load {model}")
                time.sleep(0.05)
                with suppress(ConnectionError):
                    ready = server.is_ready()
            yield server
        finally:
            process.kill()
