"""A tool round trip through each official client: call, result, answer.

With TALLOW_TEST_AGENT_MODEL, such as SmolLM2-1.7B-Instruct, the model chooses to call, and has to use the result.
Without it, the small model is made to call, and only the protocol is checked.
"""

import json
import os

import anthropic
import ollama
import openai
import pytest
from conftest import MODEL, serving
from google import genai

ABLE = os.environ.get("TALLOW_TEST_AGENT_MODEL")
CITY = {"type": "string", "enum": ["Paris", "Rome"]}
SCHEMA = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
TOOL = {"name": "get_temperature", "description": "Get the current temperature in a city."}
QUESTION, RESULT = "What is the temperature in Paris now?", "It is 23 degrees in Paris."
ASKED = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def url():
    with serving(ABLE or MODEL, "-n", "60") as server:
        yield server.url


def check(name, arguments, answer):
    assert name == TOOL["name"]
    assert arguments == {"city": "Paris"} or (not ABLE and arguments == {"city": "Rome"})
    assert "23" in answer if ABLE else answer


def test_openai_chat(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)
    ask = {"model": "smol", "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA, "strict": True}}]}
    # The small model would go on calling until its tokens ran out.
    ask["parallel_tool_calls"] = bool(ABLE)
    with client.chat.completions.stream(messages=ASKED, tool_choice="auto" if ABLE else "required", **ask) as stream:
        message = stream.get_final_completion().choices[0].message
    call = message.tool_calls[0]
    messages = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = client.chat.completions.create(messages=messages, tool_choice="auto" if ABLE else "none", **ask)
    check(call.function.name, json.loads(call.function.arguments), answer.choices[0].message.content)


def test_openai_responses(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)
    ask = {"model": "smol", "tools": [TOOL | {"type": "function", "parameters": SCHEMA, "strict": False}]}
    ask["parallel_tool_calls"] = bool(ABLE)
    with client.responses.stream(input=ASKED, tool_choice="auto" if ABLE else "required", **ask) as stream:
        call = stream.get_final_response().output[0]
    items = [*ASKED, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    answer = client.responses.create(input=items, tool_choice="auto" if ABLE else "none", **ask)
    check(call.name, json.loads(call.arguments), answer.output_text)


def test_anthropic(url):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)
    ask = {"model": "smol", "max_tokens": 60, "tools": [TOOL | {"input_schema": SCHEMA}]}
    with client.messages.stream(messages=ASKED, tool_choice={"type": "auto" if ABLE else "any"}, **ask) as stream:
        content = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": content[0].id, "content": RESULT}
    messages = [*ASKED, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    answer = client.messages.create(messages=messages, tool_choice={"type": "auto" if ABLE else "none"}, **ask)
    check(content[0].name, content[0].input, answer.content[0].text)


def test_gemini(url):
    client = genai.Client(api_key="none", http_options={"base_url": url})

    def config(mode):
        calling = {"function_calling_config": {"mode": "AUTO" if ABLE else mode}}
        return {"tools": [{"function_declarations": [TOOL | {"parameters": SCHEMA}]}], "tool_config": calling}

    chat = client.chats.create(model="smol")
    chunks = list(chat.send_message_stream(QUESTION, config("ANY")))
    call = next(call for chunk in chunks for call in chunk.function_calls or [])
    result = genai.types.Part.from_function_response(name=call.name, response={"result": RESULT})
    check(call.name, call.args, chat.send_message(result, config("NONE")).text)


@pytest.mark.skipif(not ABLE, reason="Ollama's API cannot force a call, so this needs TALLOW_TEST_AGENT_MODEL")
def test_ollama(url):
    client, tools = ollama.Client(host=url), [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    message = client.chat("smol", ASKED, tools=tools).message
    call = message.tool_calls[0].function
    messages = [*ASKED, message, {"role": "tool", "tool_name": call.name, "content": RESULT}]
    check(call.name, call.arguments, client.chat("smol", messages, tools=tools).message.content)
