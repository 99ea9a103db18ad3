"""The official `google-genai` client."""

import pytest
from conftest import ANSWER, QUESTION
from google import genai


@pytest.fixture(scope="module")
def client(url):
    return genai.Client(api_key="none", vertexai=False, http_options={"base_url": url})


def test_an_answer_is_the_same_whole_and_streamed(client):
    ask = {"model": "smol", "contents": QUESTION, "config": {"temperature": 0, "top_k": 40}}
    for chunks in [[client.models.generate_content(**ask)], list(client.models.generate_content_stream(**ask))]:
        usage = chunks[-1].usage_metadata
        assert ("".join(chunk.text or "" for chunk in chunks), chunks[-1].candidates[0].finish_reason) == (
            ANSWER,
            "STOP",
        )
        assert (usage.prompt_token_count, usage.candidates_token_count, usage.total_token_count) == (37, 8, 45)
    assert client.models.count_tokens(model="smol", contents=QUESTION).total_tokens == 37


def test_a_chat_remembers_a_streamed_answer_as_one_turn(client):
    whole, streamed = (client.chats.create(model="smol", config={"max_output_tokens": 9}) for _ in range(2))
    whole.send_message(QUESTION)
    list(streamed.send_message_stream(QUESTION))
    assert len({chat.send_message("And Spain?").usage_metadata.prompt_token_count for chat in [whole, streamed]}) == 1


def test_several_candidates_have_logprobs_and_a_limit(client):
    config = {"candidate_count": 2, "max_output_tokens": 2, "response_logprobs": True, "logprobs": 3}
    candidates = client.models.generate_content(model="smol", contents=QUESTION, config=config).candidates
    assert [(one.index, one.finish_reason) for one in candidates] == [(0, "MAX_TOKENS"), (1, "MAX_TOKENS")]
    assert [entry.token for entry in candidates[1].logprobs_result.chosen_candidates] == ["The", " capital"]


def test_the_model_is_listed(client):
    assert [(model.name, model.input_token_limit) for model in client.models.list()] == [("models/smol", 512)]


def test_a_prompt_beyond_the_window_has_googles_wording(client):
    for call in [client.models.generate_content, client.models.generate_content_stream]:
        with pytest.raises(
            genai.errors.ClientError, match=r"exceeds the maximum number of tokens allowed \(512\)"
        ) as raised:
            list(call(model="smol", contents="a " * 600))
        assert (raised.value.code, raised.value.status) == (400, "INVALID_ARGUMENT")
