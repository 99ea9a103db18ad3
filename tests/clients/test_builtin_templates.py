"""Each built-in chat template gives the prompt of the program that it stands in for: Ollama or llama-server.

TALLOW_TEST_CONVERTED names the folder of tiny GGUFs, and TALLOW_TEST_LLAMA_SERVER the llama-server command.
"""

import os
from itertools import product
from pathlib import Path

import pytest
import real_ollama
from harness import llama_server, serve
from real_ollama import needs_ollama

pytestmark = pytest.mark.skipif(
    "TALLOW_TEST_CONVERTED" not in os.environ, reason="TALLOW_TEST_CONVERTED must name the folder of tiny GGUFs"
)
needs_llama_server = pytest.mark.skipif(
    "TALLOW_TEST_LLAMA_SERVER" not in os.environ, reason="TALLOW_TEST_LLAMA_SERVER must name the llama-server command"
)

MODEL = Path(os.environ.get("TALLOW_TEST_CONVERTED", "")) / "llama3.gguf"
QUICK = ("-t", "1", "-c", "256", "--no-warmup")

LLAMA_SERVER_NAMES = [
    *["chatml", "falcon3", "granite", "llama3", "monarch", "phi3", "phi4", "zephyr", "gemma"],
    *["llama2", "llama2-sys", "llama2-sys-bos", "llama2-sys-strip"],
    *["mistral-v1", "mistral-v3", "mistral-v3-tekken", "mistral-v7", "mistral-v7-tekken"],
    *["command-r", "deepseek", "deepseek2", "deepseek3", "openchat", "smolvlm", "vicuna", "vicuna-orca"],
]
# Each renderer has its parser, from which Ollama learns that the model takes tools and whether it thinks.
PARSERS = {
    "qwen3-coder": "qwen3-coder",
    "qwen3-vl-instruct": "qwen3-vl-instruct",
    "qwen3-vl-thinking": "qwen3-vl-thinking",
    "qwen3.5": "qwen3.5",
    "gemma4-small": "gemma4",
    "gemma4-large": "gemma4",
    "functiongemma": "functiongemma",
}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning="", calls=()):
    return {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": list(calls)}


def call(name, **arguments):
    return {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, text):
    return {"role": "tool", "content": text, "tool_call_id": f"call_{name}"}


def tool(name, description, properties, **keywords):
    parameters = {"properties": properties, "type": "object", **keywords}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


PLAIN = {
    "one question": [user("Hi")],
    "system": [system("Be brief."), user("Hi")],
    "empty system": [system(""), user("Hi")],
    "turns": [system(" Be brief.\n"), user("\nHi "), assistant("\n Héllo <b> "), user("\tAnd? ")],
    "late system": [user("Hi"), assistant("Hello"), system("Be brief."), user("And?")],
    "repeated roles": [system("One."), system("Two."), user("Hi"), user("Hey"), user("And?")],
    "answer first": [system("Be brief."), assistant("Hello"), user("Hi")],
}

# No schema has two keywords that qwen3-coder writes as JSON, since Ollama writes those in a random order.
STOP = {"type": "object", "properties": {"to": {"type": ["string", "null"]}, "At": {"type": "integer", "minimum": 0}}}
TOOLS = [
    tool(
        "weather",
        'The "weather" <now> & later',
        {
            "unit": {"enum": ["°C", "°F"], "description": "The unit", "type": "string", "default": "°C"},
            "city": {"type": ["string"]},
            "Days": {"type": ["integer", "null"], "description": "How far ahead"},
            "type": {"type": "boolean"},
        },
        required=["city"],
        additionalProperties=False,
    ),
    tool(
        "route",
        "",
        {
            "stops": {"type": "array", "items": STOP | {"required": ["to"], "examples": [{"to": "Oslo", "At": 1}]}},
            "tags": {"type": "array", "items": {"type": "string", "enum": ["b", "a"]}},
            "options": {"type": "object", "properties": {"toll": {"title": "Toll", "type": "boolean"}, "by": {}}},
            "extra": {"type": "object"},
            "limit": {"anyOf": [{"type": "number"}, {"type": "string"}]},
            "mode": {"anyOf": [{"type": "string", "enum": ["car"]}, {"type": "null"}]},
            "home": {"$ref": "#/$defs/stop"},
        },
        **{"$defs": {"stop": STOP}},
    ),
    tool("time", "The time", {}),
]
WEATHER = call("weather", unit="°C", city='"A" & <B>\n', Days=3, type=True)
ROUTE = call("route", stops=[{"to": "a<b", "At": 1}, {}], limit=-2.5, extra={"z": False, "a": []})
ROUND = [
    user("Go"),
    assistant("", "\nLook it up.\n", [WEATHER, ROUTE]),
    result("weather", " 7 "),
    result("route", "{}"),
]
WITH_TOOLS = {
    "tools": [user("Hi")],
    "tools and system": [system(" Be brief. "), user("Hi")],
    "tools and their announcement": [system("You can do function calling with the following functions:"), user("Hi")],
    "results": ROUND,
    "two rounds": [*ROUND, assistant("", "", [call("time")]), result("time", "Noon")],
    "text and a call": [user("Go"), assistant("I will.", "Easy.", [call("time")]), result("time", "Noon")],
    "null": [user("Go"), assistant("", "", [call("route", mode=None)]), result("route", "None")],
    "answered results": [*ROUND, assistant("It is cold.", "Say so."), user("Thanks")],
    "question after results": [*ROUND, user("Stop")],
    "unanswered call": [user("Go"), assistant("", "", [call("time")]), user("Stop")],
}
WITH_REASONING = {
    "earlier reasoning": [user("Hi"), assistant("Hello", "Greet."), user("And?")],
    "reasoning in the text": [user("Hi"), assistant("<think>\nGreet.\n</think>\n\nHello"), user("And?")],
    "thought in the text": [user("Hi"), assistant("<|channel>thought\nGreet.<channel|> Hello"), user("And?")],
    "wrapped result": [user("Hi"), assistant("Wait", "Ask."), user("<tool_response>7</tool_response>")],
    "two answers": [user("Hi"), assistant("Hello"), assistant("there"), user("And?")],
}
CASES = PLAIN | WITH_TOOLS | WITH_REASONING


def tallow_with(name):
    return serve(MODEL, *QUICK, "--chat-template", name)


def applied(server, messages, **fields):
    return server.timed("/apply-template", {"messages": messages, **fields})[1]["prompt"]


def has_all(prompt, messages):
    return all(message["content"].strip() in prompt for message in messages)


@needs_llama_server
@pytest.mark.parametrize("name", LLAMA_SERVER_NAMES)
def test_a_template_gives_the_prompt_of_llama_server(name):
    flags = (*QUICK, "--no-jinja", "--chat-template", name)
    with llama_server(os.environ["TALLOW_TEST_LLAMA_SERVER"], MODEL, *flags) as peer, tallow_with(name) as tallow:
        for case, messages in PLAIN.items():
            for cue in [True, False]:
                expected = applied(peer, messages, add_generation_prompt=cue)
                prompt = applied(tallow, messages, add_generation_prompt=cue)
                # Where llama-server leaves out a message, Tallow repairs the conversation instead.
                assert prompt == expected or (has_all(prompt, messages) and not has_all(expected, messages)), (
                    case,
                    cue,
                )


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A real Ollama with one model for each renderer, which has the renderer's name."""
    home = tmp_path_factory.mktemp("ollama")
    with real_ollama.serve(home) as server:
        for renderer, parser in PARSERS.items():
            (home / "Modelfile").write_text(f"FROM {MODEL.resolve()}\nRENDERER {renderer}\nPARSER {parser}\n")
            real_ollama.command(server, home, "create", renderer)
        yield server


def rendered(ollama, renderer, messages, tools, think):
    messages = [message | {"thinking": message.get("reasoning_content", "")} for message in messages]
    body = {"model": renderer, "messages": messages, "tools": tools, "think": think, "options": {"num_thread": 1}}
    body |= {"stream": False, "truncate": False, "_debug_render_only": True}
    return ollama.timed("/api/chat", body)[1]["_debug_info"]["rendered_template"]


def thinking(think):
    """The fields of /apply-template that mean what Ollama's `think` does."""
    if isinstance(think, str):
        return {"reasoning_effort": think}
    return {} if think is None else {"chat_template_kwargs": {"enable_thinking": think}}


def is_comparable(renderer, case, think):
    if renderer == "functiongemma":
        # Tallow cannot read this model's calls, so it turns earlier ones into text before the template runs.
        return not any(message.get("tool_calls") for message in CASES[case])
    if renderer.startswith("gemma4"):
        # Tallow moves the text beside a call into the reasoning. In the other cases, the template follows a later
        # Ollama than 0.24: it writes `null`, closes turns differently, and opens a thought after a result.
        opens_thought = CASES[case][-1]["role"] == "tool" and think is not False
        return not opens_thought and case not in {"text and a call", "null", "question after results", "two answers"}
    return True


def compare(ollama, tallow, renderer, case, think):
    tools = TOOLS if case in WITH_TOOLS else []
    fields = {"tools": tools, **thinking(think)}
    if renderer == "functiongemma":
        # Given `tools`, Tallow would explain its generic format instead.
        fields = {"chat_template_kwargs": {"tools": tools}}
    elif renderer.startswith("gemma4") and tools:
        # Given `tools`, Tallow would inline their references and nullable choices.
        fields = thinking(think)
        fields["chat_template_kwargs"] = fields.get("chat_template_kwargs", {}) | {"tools": tools}
    expected = rendered(ollama, renderer, CASES[case], tools, think)
    prompt = applied(tallow, CASES[case], **fields)
    assert prompt == expected or (has_all(prompt, CASES[case]) and not has_all(expected, CASES[case])), (case, think)


def can_think(server, model):
    return "thinking" in server.timed("/api/show", {"model": model})[1]["capabilities"]


@needs_ollama
@pytest.mark.parametrize("renderer", PARSERS)
def test_a_template_gives_the_prompt_of_ollama(ollama, renderer):
    thinks = can_think(ollama, renderer)
    with tallow_with(renderer) as tallow:
        assert can_think(tallow, "model") == thinks
        for case, think in product(CASES, [None, True, False, "low"] if thinks else [None, False]):
            if is_comparable(renderer, case, think):
                compare(ollama, tallow, renderer, case, think)


@needs_ollama
@pytest.mark.parametrize("renderer", [name for name in PARSERS if name.startswith("qwen")])
def test_an_answer_is_continued_as_ollama_continues_it(ollama, renderer):
    messages = [user("Hi"), assistant("Well,", "Greet.")]
    with tallow_with(renderer) as tallow:
        prompt = applied(tallow, messages, continue_final_message=True, add_generation_prompt=False)
    assert prompt == rendered(ollama, renderer, messages, [], None)


@needs_ollama
@pytest.mark.parametrize("name", ["qwen3.8", "ornith"])
def test_a_successor_of_qwen3_5_gives_its_prompt_for_the_first_question(ollama, name):
    """Ollama 0.24 has neither renderer, so only what they share with qwen3.5 can be compared."""
    with tallow_with(name) as tallow:
        for case in ["one question", "system", "tools and system", "two rounds", "text and a call"]:
            compare(ollama, tallow, "qwen3.5", case, None)
