"""Records what a released binary promises, and files that it wrote, in tests/fixtures/releases/VERSION.

    python tests/oracles/release.py BINARY TEXT_MODEL VISION_MODEL

The models are the folders `tiny-*/llama-1` and `tiny-*/idefics3` that the end-to-end tests leave in
target/release/deps. Run this once for each release, in that release's checkout. It refuses to write a record twice.
"""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any, Self

RELEASES = Path(__file__).parent.parent / "fixtures" / "releases"

VARIABLES = """TALLOW_HOME TALLOW_ISA TALLOW_LOG OLLAMA_MODELS HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE XDG_CACHE_HOME
    HF_HUB_OFFLINE HF_ENDPOINT HF_TOKEN HF_TOKEN_PATH TALLOW_REGISTRY OLLAMA_KEEP_ALIVE OLLAMA_ORIGINS
    OLLAMA_CONTEXT_LENGTH OLLAMA_NUM_PARALLEL"""

# Spellings that --help does not show. Each is recorded for the commands that take it.
HIDDEN_FLAGS = """--hf-repo=x --models-max=2 --spec-draft-model=x --draft=2 --draft-n=2 --spec-draft-n-max=2
    --swa-checkpoints=2 --predict=2 --max-tokens=2 --temperature=2 --cache-prompt -md=x -hfd=x -mm=x -ctxcp=2 -np=2
    -hf=x -hfr=x -hff=x -to=2 --spec-type=none --spec-type=draft-simple --spec-type=ngram-simple --spec-type=ngram-mod
    --spec-type=ngram-cache --spec-type=ngram-map-k --spec-type=ngram-map-k4v --log-format=text
    --spec-type=auto --spec-type=draft-mtp -ngl=2 -cmoe -ncmoe=2 -ctk=q8_0 -ctv=q8_0 -dev=cpu -rea=on -jf=x -hfrd=x"""

# The first of these that a flag takes is recorded as its value.
VALUES = [
    "2",
    "cpu",
    "q8_0",
    "ngram",
    "json",
    "x:0.5",
    "2+1.5",
    "on",
    "none",
    "mean",
    "a=int:2",
    "{}",
    "top_k",
    "chatml",
]

SERVE = "serve -t 1 -m from-ollama -m embedder --temp 0 -n 4 --ignore-eos --slot-save-path slots"


class Binary:
    """The released binary, with all its files under one folder."""

    def __init__(self, path: str, root: Path) -> None:
        self.path = path
        self.root = root
        self.environment = {
            "HOME": str(root),
            "TALLOW_HOME": str(root / "home"),
            "OLLAMA_MODELS": str(root / "ollama"),
            "HF_HUB_CACHE": str(root / "hub"),
            "HF_HUB_OFFLINE": "1",
        }

    def run(self, *args: str) -> str:
        return subprocess.check_output([self.path, *args], cwd=self.root, env=self.environment, text=True)

    def accepts(self, line: str) -> bool:
        return subprocess.run([self.path, *line.split(), "--help"], check=False, capture_output=True).returncode == 0


class Server:
    """`tallow serve` on a free loopback port."""

    def __init__(self, binary: Binary, line: str) -> None:
        command = [binary.path, *line.split(), "--port", "0"]
        self.process = subprocess.Popen(command, cwd=binary.root, env=binary.environment, stderr=subprocess.PIPE)
        assert self.process.stderr
        addresses = (re.search(rb"listening on (http://[\d.:]+)", logged) for logged in self.process.stderr)
        self.address = next(found[1].decode() for found in addresses if found)
        threading.Thread(target=self.process.stderr.read, daemon=True).start()

    def __enter__(self) -> Self:
        while self.send("GET", "/health")[0] != 200:
            time.sleep(0.05)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()

    def send(self, method: str, path: str, body: Any = None) -> tuple[int, str]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.address + path, data, method=method)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        return response.status, response.read().decode()


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def start_hub(files: dict[str, bytes]) -> str:
    """Serves one repository on loopback, and returns its address."""
    listing = [
        {"type": "file", "path": name, "size": len(data), "oid": "", "lfs": {"oid": sha256(data)}}
        for name, data in files.items()
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if "/resolve/" in self.path:
                body = files[self.path.rsplit("/", 1)[1]]
            else:
                body = json.dumps(listing if "/tree/" in self.path else {"sha": "c" * 40}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    hub = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{hub.server_port}"


def write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def store_models(binary: Binary, text_model: Path, vision_model: Path) -> None:
    """Has the binary convert two models, pull one, copy both, and create one with a Modelfile's line."""
    root = binary.root
    binary.run("convert", str(text_model), "text.gguf", "--quant", "f16")
    layers = []
    for kind, data in [("model", (root / "text.gguf").read_bytes()), ("system", b"Be brief.")]:
        write(root / "ollama" / "blobs" / f"sha256-{sha256(data)}", data)
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{sha256(data)}"})
    write(root / "ollama/manifests/registry.ollama.ai/library/stored/latest", json.dumps({"layers": layers}).encode())

    converted = binary.run("convert", str(vision_model), "vision-F16.gguf", "--quant", "f16").split()
    online = Binary(binary.path, root)
    del online.environment["HF_HUB_OFFLINE"]
    online.environment["HF_ENDPOINT"] = start_hub({name: (root / name).read_bytes() for name in converted})
    online.run("pull", "owner/name:F16")
    with Server(binary, "serve") as server:
        for source, copy in [("hf.co/owner/name:F16", "copied"), ("stored", "from-ollama")]:
            assert server.send("POST", "/api/copy", {"source": source, "destination": copy})[0] == 200
        created = {"model": "created", "from": "from-ollama", "system": "Be kind.", "stream": False}
        assert server.send("POST", "/api/create", created)[0] == 200


def write_embedder(text_model: Path, folder: Path) -> None:
    shutil.copytree(text_model, folder)
    write(folder / "modules.json", json.dumps([{"type": "Transformer"}, {"type": "Pooling"}]).encode())
    write(folder / "1_Pooling" / "config.json", json.dumps({"pooling_mode": "lasttoken"}).encode())


def llama_server_flags() -> list[str]:
    """The flags that Tallow accepts and ignores, from the tables in the source."""
    source = (RELEASES.parents[2] / "server/src/cli/llama_flags/tables.rs").read_text()
    flags = []
    for table, value in [("SWITCHES", ""), ("WITH_VALUE", " 2"), ("WITH_STATE", " on")]:
        found = re.search(rf'const IGNORED_{table}: &str = "([^"]*)"', source)
        assert found, table
        flags += [flag + value for flag in found[1].replace("\\", "").split()]
    return flags


def record_flags(binary: Binary) -> dict[str, list[str]]:
    listed = binary.run("--help").split("Commands:")[1].split("\n\n")[0]
    commands = [name for name in re.findall(r"^  (\w+)", listed, re.MULTILINE) if name != "help"]
    recorded = {}
    for command in [*commands, "ls"]:
        flags = [""]
        shown = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)( <)?", binary.run(command, "--help"), re.MULTILINE)
        for short, long, takes_value in shown:
            if long in ("--help", "--version"):
                continue
            values = VALUES if takes_value else [""]
            value = next((value for value in values if binary.accepts(f"{command} {long} {value}")), None)
            assert value is not None, f"add a value for {long} to VALUES"
            flags += [f"{spelling} {value}".strip() for spelling in (short, long) if spelling]
        hidden = [flag.replace("=", " ") for flag in HIDDEN_FLAGS.split()]
        hidden += llama_server_flags() if command == "serve" else []
        recorded[command] = flags + [flag for flag in hidden if binary.accepts(f"{command} {flag}")]
    recorded["completions"] += ["bash", "zsh", "fish", "elvish", "powershell"]
    return recorded


def record_flag_variables(binary: Binary) -> dict[str, str]:
    variables = {}
    for section in re.split(r"^ +(?:-\w, )?(?=--\w)", binary.run("serve", "--help"), flags=re.MULTILINE)[1:]:
        if found := re.search(r"\[env: (\w+)", section):
            variables[found[1]] = section.split()[0]
    return variables


def requests() -> Iterator[tuple[str, str, Any]]:
    """A request for each route, and for its stream if it has one. They depend on each other's effects."""
    model = {"model": "from-ollama"}
    chat = model | {"messages": [{"role": "user", "content": "Hi"}]}
    raw = model | {"prompt": "Hi"}
    contents = {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}
    generating: list[tuple[str, dict[str, Any]]] = [
        ("/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 2}),
        ("/chat/completions", chat | {"return_token_ids": True}),
        ("/v1/completions", raw | {"return_token_ids": True, "return_progress": True}),
        ("/v1/responses", model | {"input": "Hi"}),
        ("/responses", model | {"input": "Hi"}),
        ("/v1/messages", chat | {"max_tokens": 4}),
        ("/api/chat", chat),
        ("/api/generate", raw),
        ("/completions", raw),
        ("/completion", raw | {"n_probs": 2, "id_slot": 0}),
    ]
    for path, body in generating:
        yield "POST", path, body | {"stream": False}
        yield "POST", path, body | {"stream": True}
    for action in ["generateContent", "streamGenerateContent?alt=sse", "countTokens"]:
        yield "POST", f"/v1beta/models/from-ollama:{action}", contents
    yield "POST", "/v1/models/from-ollama:generateContent", contents
    yield "POST", "/v1/messages/count_tokens", chat
    yield "POST", "/v1/chat/completions/input_tokens", chat
    yield "POST", "/v1/responses/input_tokens", model | {"input": "Hi"}
    yield "POST", "/apply-template", chat
    yield "POST", "/tokenize", model | {"prompt": "Hi", "add_special_tokens": False}
    yield "POST", "/tokenize", model | {"content": "Hi", "with_pieces": True}
    yield "POST", "/detokenize", model | {"tokens": [77]}
    for action in ["save", "restore", "erase"]:
        yield "POST", f"/slots/0?action={action}&model=from-ollama", model | {"filename": "slot"}
    for path in ["/", "/ui", "/health", "/v1/health", "/metrics", "/api/version", "/api/tags", "/api/ps", "/models"]:
        yield "GET", path, None
    for path in ["/props", "/slots", "/tokenizer_info", "/lora-adapters"]:
        yield "GET", f"{path}?model=from-ollama", None
    for path in ["/v1/models", "/v1/models/copied", "/v1beta/models", "/v1beta/models/copied"]:
        yield "GET", path, None
    for path in ["/v1/embeddings", "/embeddings", "/api/embed"]:
        yield "POST", path, {"model": "embedder", "input": ["Hi"]}
    yield "POST", "/api/embeddings", {"model": "embedder", "prompt": "Hi"}
    yield "POST", "/embedding", {"model": "embedder", "content": "Hi"}
    yield "POST", "/lora-adapters?model=from-ollama", []
    # These models can neither fill in the middle nor rank, so these record the refusal.
    yield "POST", "/infill", model | {"input_prefix": "a", "input_suffix": "b"}
    for path in ["/v1/rerank", "/rerank", "/v1/reranking", "/reranking", "/v2/rerank"]:
        yield "POST", path, {"model": "embedder", "query": "Hi", "documents": ["Ho"]}
    yield "POST", "/api/show", model
    yield "POST", "/api/generate", model | {"keep_alive": 0}
    yield "POST", "/api/pull", {"model": "hf.co/owner/name:F16", "stream": False}
    yield "POST", "/api/copy", {"source": "copied", "destination": "again"}
    yield "DELETE", "/api/delete", {"model": "again"}
    yield "POST", "/api/create", {"model": "made", "from": "from-ollama", "system": "Hi", "stream": False}
    for path in ["/v1/chat/completions", "/v1/messages", "/api/chat", "/apply-template"]:
        yield "POST", path, chat | {"model": "absent", "max_tokens": 4}
    yield "POST", "/v1beta/models/absent:generateContent", contents


def fields(value: Any, path: str = "") -> set[str]:
    """The path and type of each value, as `releases.rs` spells them."""
    if value is None:
        return set()
    if isinstance(value, list):
        return {f"{path}:array"}.union(*(fields(item, f"{path}[]") for item in value))
    if isinstance(value, dict):
        return {f"{path}:object"}.union(*(fields(member, f"{path}.{key}") for key, member in value.items()))
    kind = {bool: "boolean", str: "string"}.get(type(value), "number")
    return {f"{path}:{kind}"}


def record_call(server: Server, method: str, path: str, body: Any) -> dict[str, Any]:
    status, text = server.send(method, path, body)
    found: set[str] = set()
    for line in text.split("\n"):
        event = line.removeprefix("data: ")
        if event.startswith(("{", "[{")):
            found |= fields(json.loads(event))
    return {"method": method, "path": path, "body": body, "status": status, "fields": sorted(found)}


def record_metrics(server: Server) -> list[str]:
    lines = server.send("GET", "/metrics")[1].splitlines()
    types = [line for line in lines if line.startswith("# TYPE")]
    return types + [line.rsplit(" ", 1)[0] for line in lines if not line.startswith("#")]


def main() -> None:
    path = str(Path(sys.argv[1]).resolve())
    text_model = Path(sys.argv[2]).resolve()
    vision_model = Path(sys.argv[3]).resolve()
    version = subprocess.check_output([path, "--version"], text=True).split()[1]
    out = RELEASES / version
    if (out / "interface.json").exists():
        sys.exit(f"{version} is recorded already, and a record is never made anew.")
    # The catalog's records hold this path, so it says nothing of the machine.
    root = Path(f"/tmp/tallow-{version}")
    root.mkdir()
    try:
        binary = Binary(path, root)
        store_models(binary, text_model, vision_model)
        # The links in the cache become files, so that the folder can be checked out on any system.
        shutil.copytree(root / "hub", out / "hub", ignore=shutil.ignore_patterns("blobs", ".locks"))
        shutil.copytree(root / "home", out / "home", ignore=shutil.ignore_patterns(".*", "incoming"))
        shutil.copytree(root / "ollama", out / "ollama")
        write_embedder(text_model, root / "embedder")
        with Server(binary, SERVE) as server:
            calls = [record_call(server, *request) for request in requests()]
            metrics = record_metrics(server)
        interface = {
            "root": str(root),
            "flags": record_flags(binary),
            "flag_variables": record_flag_variables(binary),
            "variables": VARIABLES.split(),
            "serve": SERVE,
            "calls": calls,
            "metrics": metrics,
            "plan_fields": sorted(fields(json.loads(binary.run("plan", "--json", "text.gguf")))),
        }
        (out / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    finally:
        shutil.rmtree(root)


if __name__ == "__main__":
    main()
