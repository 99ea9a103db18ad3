"""One conversation through every client."""

import anthropic
import ollama
import openai
from google import genai

SYSTEM = "You are terse. Écris bien."
TURNS = [("user", "Name a colour."), ("assistant", "Blue."), ("user", "Why is the sky that colour?")]


def test_all_five_chat_routes_give_the_same_prompt_count_and_greedy_text(url):
    turns = [{"role": role, "content": text} for role, text in TURNS]
    messages, seen = [{"role": "system", "content": SYSTEM}, *turns], []

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    reply = client.chat.completions.create(model="smol", messages=messages, max_completion_tokens=24)
    seen.append((reply.usage.prompt_tokens, reply.choices[0].message.content))
    reply = client.responses.create(model="smol", instructions=SYSTEM, input=turns, max_output_tokens=24)
    seen.append((reply.usage.input_tokens, reply.output_text))

    reply = ollama.Client(url).chat("smol", messages, options={"num_predict": 24})
    seen.append((reply.prompt_eval_count, reply.message.content))

    client = anthropic.Anthropic(base_url=url, api_key="none")
    reply = client.messages.create(model="smol", system=SYSTEM, messages=turns, max_tokens=24)
    seen.append((reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.content[0].text))

    client = genai.Client(api_key="none", vertexai=False, http_options={"base_url": url})
    contents = [{"role": role.replace("assistant", "model"), "parts": [{"text": text}]} for role, text in TURNS]
    config = {"system_instruction": SYSTEM, "max_output_tokens": 24}
    reply = client.models.generate_content(model="smol", contents=contents, config=config)
    seen.append((reply.usage_metadata.prompt_token_count, reply.text))

    assert seen == [seen[0]] * 5 and len(seen[0][1]) > 20
