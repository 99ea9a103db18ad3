"""The official `anthropic` client."""

import anthropic
import pytest
from conftest import ANSWER, QUESTION

MESSAGES = [{"role": "user", "content": QUESTION}]
ASK = {"model": "smol", "messages": MESSAGES, "max_tokens": 20}


@pytest.fixture(scope="module")
def client(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)


def test_a_message_is_the_same_whole_and_streamed(client):
    with client.messages.stream(**ASK) as stream:
        streamed = stream.get_final_message()
    for reply in [client.messages.create(**ASK), streamed]:
        assert ([block.text for block in reply.content], reply.stop_reason) == ([ANSWER], "end_turn")
        assert (reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (37, 8)
    assert client.messages.count_tokens(model="smol", messages=MESSAGES).input_tokens == 37


def test_a_last_assistant_turn_is_continued(client):
    messages = [*MESSAGES, {"role": "assistant", "content": "The capital of"}]
    assert client.messages.create(**ASK | {"messages": messages}).content[0].text == " Japan is Tokyo."


def test_an_answer_says_what_cut_it_short(client):
    reply = client.messages.create(**ASK, stop_sequences=[" is"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "The capital of Japan",
        "stop_sequence",
        " is",
    )
    assert client.messages.create(**ASK | {"max_tokens": 2}).stop_reason == "max_tokens"


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["smol"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_window_has_anthropics_wording(client, stream):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 6\d\d tokens > 512 maximum"):
        client.messages.create(**ASK | {"messages": [{"role": "user", "content": "a " * 600}]}, stream=stream)
