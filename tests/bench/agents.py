#!/usr/bin/env python3
"""What schemas cost and whether they hold, and what speculation gains, against the same server without them.

tests/bench/agents.py MODEL [schemas] [speculation] [--draft MODEL]

If a MODEL is a missing file that shapes.py knows, such as MODELS/135M-Q8_0.gguf, it gets random weights.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from inspect import getsource
from pathlib import Path
from statistics import median
from typing import Any

import jsonschema
from harness import NO_SPECULATION, Server, free_port, processor, serve, tokens
from shapes import real_or_random

Json = dict[str, Any]


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TREE = record(value=WHOLE, children={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2})
SCHEMAS: list[Json] = [
    {"type": "object"},
    record(name=TEXT, age=WHOLE),
    record(colour={"enum": ["red", "green", 3, None]}),
    record(kind={"const": "cat"}, lives={"type": "integer", "minimum": 1, "maximum": 9}),
    record(nickname={"type": ["string", "null"]}),
    record(phone={"type": "string", "pattern": "^\\d{3}-\\d{4}$"}),
    record(word={"type": "string", "pattern": "q[a-z]"}),
    record(code={"type": "string", "minLength": 3, "maxLength": 5}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 9.5}),
    record(step={"type": "integer", "multipleOf": 5}),
    {"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [WHOLE, {"type": "boolean"}], "items": False, "minItems": 2},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"$defs": {"a": record(b={"$ref": "#/$defs/b"}), "b": record(city=TEXT)}, **record(a={"$ref": "#/$defs/a"})},
    {"anyOf": [record(yes=TEXT), record(no=WHOLE)]},
    {"oneOf": [record(kind={"const": "a"}, n=WHOLE), record(kind={"const": "b"}, s=TEXT)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 99}]},
    {"type": "object", "additionalProperties": WHOLE},
    record(**{'é "quoted"': TEXT}) | {"required": []},
]
FILE = "\n\n".join([getsource(tokens), getsource(processor), getsource(free_port), getsource(Server.open)])
HEROES = ["lighthouse keeper", "baker", "sailor", "fox", "pilot", "violinist", "farmer", "detective"]
STORIES = [f"Write a story about a {hero}." for hero in HEROES]
# Each task's questions are asked at once.
TASKS = {
    "Repeat a file": [f"```python\n{FILE}```\nRepeat this whole file, but rename `free_port` to `spare_port`."],
    "Free prose": STORIES[:1],
    "Free prose, 8 streams": STORIES,
}


def ask(server: Server, question: str, count: int, **fields: Any) -> Json:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": count, "temperature": 0} | fields
    return dict(server.timed("/v1/chat/completions", body)[1])


def schemas(model: Path) -> None:
    def sample(seed: int, count: int = 48, held: bool = True) -> Json:
        limits = {"json_schema": SCHEMAS[seed % 20]} if held else {"ignore_eos": True}
        return ask(server, "Give a short example in JSON.", count, temperature=1, seed=seed, **limits)

    with serve(model, "-c", 512, "-np", 8, *NO_SPECULATION) as server:
        with ThreadPoolExecutor(8) as pool:
            choices = [answer["choices"][0] for answer in pool.map(sample, range(200))]
        whole = [(seed, one["message"]) for seed, one in enumerate(choices) if one["finish_reason"] != "length"]
        for seed, message in whole:
            jsonschema.validate(
                json.loads(message["content"]), SCHEMAS[seed % 20], format_checker=jsonschema.FormatChecker()
            )
        ratios = []
        for seed in range(20):
            held, free = (sample(seed, 16, held)["timings"]["predicted_per_token_ms"] for held in (True, False))
            ratios.append(held / free)
    print(f"{len(whole)} of 200 samples ended and all are valid. A token costs {median(ratios) - 1:+.1%} (median)")


def speculation(model: Path, draft: Path | None, rounds: int) -> None:
    """Speeds are by the client's clock. The first round caches the prompts, and is not counted."""
    kinds = {"none": [*NO_SPECULATION], "default": []} | ({"draft": ["-md", str(draft)]} if draft else {})

    def answer(server: Server, questions: list[str]) -> tuple[float, list[Json]]:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(questions)) as pool:
            answers = list(pool.map(lambda question: ask(server, question, 200), questions))
        return sum(one["usage"]["completion_tokens"] for one in answers) / (time.perf_counter() - start), answers

    with ExitStack() as stack:
        servers = {name: stack.enter_context(serve(model, "-c", 1024, "-np", 8, *kinds[name])) for name in kinds}
        for task, questions in TASKS.items():
            first = {name: answer(server, questions)[1] for name, server in servers.items()}
            if len({str([one["choices"] for one in answers]) for answers in first.values()}) > 1:
                raise SystemExit(f"{task}: the answers differ")
            runs = [{name: answer(server, questions)[0] for name, server in servers.items()} for _ in range(rounds)]
            for name in kinds:
                speed = median(run[name] for run in runs)
                ratio = median(run[name] / run["none"] for run in runs)
                right, made = (
                    sum(one["timings"][key] for one in first[name]) for key in ("draft_n_accepted", "draft_n")
                )
                print(f"{task}, {name}: {speed:.1f} tokens a second, {ratio:.3f}×, {right}/{made} right", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("parts", nargs="*", default=["schemas", "speculation"])
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model = real_or_random(args.model)
    draft = real_or_random(args.draft) if args.draft else None
    if (model, draft) != (args.model, args.draft):
        print("With random weights, the share of right drafts says nothing about a real model's.")
    print(processor())
    if "schemas" in args.parts:
        schemas(model)
    if "speculation" in args.parts:
        speculation(model, draft, args.rounds)
