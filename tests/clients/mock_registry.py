"""A registry on loopback with Ollama's protocol, from which the real Ollama can pull too."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LAYER_TYPE = "application/vnd.ollama.image."


def digest_of(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.manifests = {}
        self.blobs = {}
        # The path and first byte of each GET.
        self.requests = []
        # With this, no byte of a blob is sent beyond that many.
        self.cut_at = None

    def describe(self, media_type, content):
        self.blobs[digest_of(content)] = content
        return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}

    def publish(self, name, tag, family="llama", **layers):
        """Each keyword is a layer's kind, and its value is bytes, text or JSON."""
        as_text = {kind: body if isinstance(body, bytes | str) else json.dumps(body) for kind, body in layers.items()}
        as_bytes = {kind: body if isinstance(body, bytes) else body.encode() for kind, body in as_text.items()}
        config = json.dumps({"model_format": "gguf", "model_family": family, "model_families": [family]})
        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": self.describe("application/vnd.docker.container.image.v1+json", config.encode()),
            "layers": [self.describe(LAYER_TYPE + kind, body) for kind, body in as_bytes.items()],
        }
        self.manifests[f"/v2/library/{name}/manifests/{tag}"] = json.dumps(manifest).encode()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.answer()

    def answer(self):
        registry = self.server
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        is_get = self.command == "GET"
        if is_get:
            registry.requests.append((self.path, int(first)))
        digest = self.path.rpartition("/")[2]
        content = registry.manifests.get(self.path, registry.blobs.get(digest))
        if content is None:
            return self.send_error(404)
        end = int(last) + 1 if last else len(content)
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(end - int(first)))
        if "Range" in self.headers:
            self.send_header("Content-Range", f"bytes {first}-{end - 1}/{len(content)}")
        # Ollama downloads a blob from where this header points.
        self.send_header("Location", f"http://{registry.host}/storage/{digest}")
        self.end_headers()
        if is_get:
            self.wfile.write(content[int(first) : min(end, registry.cut_at or end)])


@contextmanager
def running():
    with Registry() as registry:
        threading.Thread(target=registry.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield registry
        finally:
            registry.shutdown()
