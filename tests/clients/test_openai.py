"""The official `openai` client."""

import openai
import pytest
from conftest import ANSWER, QUESTION

ASK = {"model": "smol", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}


@pytest.fixture(scope="module")
def client(url):
    # By default the client takes any JSON. This makes it hold each response to its own types.
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["smol"]
    assert client.models.retrieve("smol").id == "smol"


def test_a_chat_has_its_answer_logprobs_and_usage(client):
    reply = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=3)
    choice = reply.choices[0]
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == ANSWER
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in choice.logprobs.content)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (37, 8)


def test_a_streamed_chat_ends_with_its_usage(client):
    *chunks, last = client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage.total_tokens) == ("stop", [], 45)


def test_the_streaming_helper_puts_several_choices_together(client):
    with client.chat.completions.stream(**ASK, n=2) as stream:
        reply = stream.get_final_completion()
    assert [(choice.message.role, choice.message.content) for choice in reply.choices] == [("assistant", ANSWER)] * 2


def test_a_completion_is_the_same_whole_and_streamed(client):
    request = {"model": "smol", "prompt": "1, 2, 3, 4,", "max_tokens": 5, "temperature": 0, "logprobs": 2}
    choice = client.completions.create(**request).choices[0]
    assert (choice.text, choice.finish_reason, "".join(choice.logprobs.tokens)) == (" 5, 6", "length", " 5, 6")
    # The client's types have no room for the nulls in OpenAI's own streams and echoes.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="none", max_retries=0)
    assert "".join(chunk.choices[0].text for chunk in lenient.completions.create(**request, stream=True)) == choice.text
    echoed = lenient.completions.create(**request, echo=True).choices[0]
    assert (echoed.text, echoed.logprobs.token_logprobs[0]) == ("1, 2, 3, 4, 5, 6", None)
    assert echoed.logprobs.token_logprobs[-5:] == choice.logprobs.token_logprobs


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_window_raises_the_clients_own_error(client, stream):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512 tokens") as raised:
        client.chat.completions.create(model="smol", messages=[{"role": "user", "content": "a " * 600}], stream=stream)
    assert raised.value.code == "context_length_exceeded"


def test_a_response_is_the_same_whole_and_streamed(client):
    with client.responses.stream(model="smol", input=QUESTION, include=["reasoning.encrypted_content"]) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == ANSWER
    for reply in [client.responses.create(model="smol", input=QUESTION), streamed]:
        assert (reply.output_text, reply.status, reply.usage.total_tokens) == (ANSWER, "completed", 45)


def test_a_responses_output_can_be_sent_back_as_input(client):
    asked = [{"role": "user", "content": [{"type": "input_text", "text": QUESTION}]}]
    first = client.responses.create(model="smol", input=asked)
    second = client.responses.create(model="smol", input=[*asked, *first.output, *asked], max_output_tokens=2)
    assert second.usage.input_tokens_details.cached_tokens >= 44
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_response_beyond_the_window_fails_as_an_event_when_streamed(client, url):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        client.responses.create(model="smol", input="a " * 600)
    # The client's types lack this code, which OpenAI itself sends.
    lenient = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    *_, last = lenient.responses.create(model="smol", input="a " * 600, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
