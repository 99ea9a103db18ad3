#!/usr/bin/env python3
"""How time and memory grow when a large request becomes ten times as large. Most are then refused as too long.

tests/bench/scaling.py MODEL

If MODEL is a missing file that shapes.py knows, such as MODELS/135M-Q8_0.gguf, it gets random weights.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import serve
from shapes import real_or_random


def chat(**fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1} | fields


def fields(count: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"field{index}": {"type": "string"} for index in range(count)}}


REQUESTS: dict[str, Callable[[int], dict[str, Any]]] = {
    "Prose, 1 MB": lambda n: chat(messages=[{"role": "user", "content": "So it goes on. " * 70_000 * n}]),
    "One word, 1 MB": lambda n: chat(messages=[{"role": "user", "content": "abcde" * 200_000 * n}]),
    "1,000 messages": lambda n: chat(messages=[{"role": "user", "content": "So it goes on. " * 20}] * 1000 * n),
    "100 tools": lambda n: chat(
        tools=[{"function": {"name": f"f{i}", "parameters": fields(50)}} for i in range(100 * n)]
    ),
    "A schema of 100 fields": lambda n: chat(json_schema=fields(100 * n)),
    "A stop string, 1 MB": lambda n: chat(stop="ab" * 500_000 * n),
}

if __name__ == "__main__":
    model = real_or_random(Path(sys.argv[1]))
    print("| Request | Time | Ten times as large | Memory | Ten times as large |\n" + "|---" * 5 + "|")
    for name, make in REQUESTS.items():
        times, sizes = [], []
        for factor in (1, 10):
            with serve(model, "-c", 512) as server:
                server.timed("/v1/chat/completions", chat(json_schema={}))
                before, body, start = server.peak_bytes(), make(factor), time.perf_counter()
                with server.open("/v1/chat/completions", body) as response:
                    response.read()
                times.append(f"{(time.perf_counter() - start) * 1e3:.0f} ms ({response.status})")
                sizes.append(f"{(server.peak_bytes() - before) / 1e6:.0f} MB")
        print("| " + " | ".join([name, *times, *sizes]) + " |", flush=True)
