"""Agent frameworks, at their default settings, each finish a tool loop and a structured answer.

The small model is made to call the tool, so only the protocol is checked.
"""

from typing import Literal

import pydantic
import pytest
import vercel_sdk
from conftest import MODEL, serving
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from openai import BadRequestError
from pydantic_ai import Agent
from pydantic_ai.messages import ToolReturnPart

QUESTION, RESULT = "What is the temperature in Paris now?", "It is 23 degrees."
CITIES = ["Paris", "Rome"]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


def temperature(city: Literal["Paris", "Rome"]) -> str:
    """Get the current temperature in a city."""
    return RESULT


@pytest.fixture(scope="module")
def url():
    with serving(MODEL, "-n", "60", "-c", "2048") as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        patch.setenv("OPENAI_API_KEY", "none")
        patch.setenv("LANGSMITH_TRACING", "false")
        yield server.url


def test_langchain(url):
    model = ChatOpenAI(model="smol")
    wrapped = tool(temperature)
    called = model.bind_tools([wrapped], tool_choice="temperature").invoke([HumanMessage(QUESTION)])
    (call,) = called.tool_calls
    answer = model.bind_tools([wrapped], tool_choice="none").invoke(
        [HumanMessage(QUESTION), called, wrapped.invoke(call)]
    )
    assert call["args"]["city"] in CITIES and answer.text
    assert isinstance(model.with_structured_output(Place).invoke(QUESTION), Place)


def test_langchains_token_ids_are_refused_since_they_are_openais(url):
    with pytest.raises(BadRequestError, match="check_embedding_ctx_length"):
        OpenAIEmbeddings(model="smol").client.create(model="smol", input=[[9906, 1917]])


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_pydantic_ai(url, api):
    def settings(context):
        return {"tool_choice": ["temperature"] if context.run_step == 1 else "none"}

    run = Agent(f"{api}:smol", tools=[temperature], model_settings=settings).run_sync(QUESTION)
    parts = [part for message in run.all_messages() for part in message.parts]
    assert {part.content for part in parts if isinstance(part, ToolReturnPart)} == {RESULT} and run.output
    structured = Agent(f"{api}:smol", output_type=Place).run_sync("Which city?", message_history=run.all_messages())
    assert isinstance(structured.output, Place)


@vercel_sdk.needs_vercel_sdk
def test_vercel_ai_sdk(url):
    outcome = vercel_sdk.run("loop.js", url)
    assert outcome["asked"] in [["Paris"], ["Rome"]] and outcome["answer"]
    assert outcome["structured"]["city"] in CITIES and "item_reference" in outcome["sent"]
