"""A random model answers schemas, and jsonschema checks each answer. Only its grammar keeps such a model in shape.

TALLOW_TEST_FUZZ multiplies the number of random schemas.
"""

import datetime
import enum
import itertools
import json
import os
import random
import uuid
from pathlib import Path
from typing import Annotated, Literal

import numpy
import openai
import pydantic
import pytest
import vercel_sdk
from conftest import serving
from jsonschema import Draft202012Validator
from safetensors.numpy import save_file

TINY = Path(__file__).parents[1] / "fixtures" / "tiny"
ROUNDS = 200 * int(os.environ.get("TALLOW_TEST_FUZZ", "1"))

# What in a template tells its family's spelling of calls. "format" asks for a response format, and not for a call.
SPELLINGS = {"format": "", "hermes": "<tool_call>", "xml": "<function=", "gemma": "<|tool_call>", "glm": "<arg_key>"}
END_OF_XML, GEMMA_QUOTE, END_OF_GLM = "\n</parameter>\n", '<|"|>', "</arg_value>"
# Without these, a string or a number would seldom end.
BIASES = [
    ['"', 6],
    [END_OF_XML, 5],
    [GEMMA_QUOTE, 5],
    [END_OF_GLM, 5],
    ["<|im_end|>", 2],
    [",", 2],
    ["]", 2],
    ["}", 2],
    ["0", 1],
]


def write_random_model(folder):
    recipe = json.loads((TINY / "llama-1.json").read_text())
    tokenizer = json.loads((TINY / "tokenizer.json").read_text())
    config, shapes = recipe["config"], recipe["shapes"]
    for content in [END_OF_XML, GEMMA_QUOTE, END_OF_GLM]:
        added = {"id": config["vocab_size"], "content": content, "special": content == GEMMA_QUOTE}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
        config["vocab_size"] += 1
    shapes["model.embed_tokens.weight"][0] = config["vocab_size"]
    rng = numpy.random.default_rng(0)
    weights = {name.replace(".N.", ".0."): rng.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))


class Model:
    def __init__(self, url, spelling):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.spelling = spelling

    def answers(self, schema, count, seed=0, strict=True):
        """Those of `count` answers that ended within their tokens."""
        if self.spelling == "format":
            asked = {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "f", "schema": schema, "strict": strict},
                }
            }
        else:
            asked = {
                "tools": [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}],
                "tool_choice": {"type": "function", "function": {"name": "f"}},
            }
        body = asked | {"logit_bias": BIASES, "top_k": 0, "top_p": 1, "temperature": 1, "max_tokens": 480}
        messages = [{"role": "user", "content": "Hi"}]
        reply = self.client.chat.completions.create(
            model="smol", messages=messages, n=count, seed=seed, extra_body=body
        )
        messages = [choice.message for choice in reply.choices if choice.finish_reason != "length"]
        if self.spelling == "format":
            return [json.loads(message.content) for message in messages]
        assert all(len(message.tool_calls or []) == 1 for message in messages), (schema, messages)
        return [json.loads(message.tool_calls[0].function.arguments) for message in messages]


@pytest.fixture(scope="module", params=SPELLINGS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    write_random_model(folder)
    # It shows only the tools' descriptions, so that a long schema leaves room for the answer. A template that does not
    # show those would get the generic format.
    listing = "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}"
    template = folder / "chat_template.jinja"
    template.write_text("{# tool_calls " + SPELLINGS[request.param] + " #}" + listing + "{{ messages[-1].content }}")
    with serving(folder, "--threads", "1") as server:
        yield Model(server.url, request.param)


def argument(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], "additionalProperties": False}


def assert_fit(answers, schema):
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    for answer in answers:
        assert validator.is_valid(answer), f"{json.dumps(answer)} does not fit {json.dumps(schema)}"


class RandomSchemas:
    """Draws from few names and values, so that a schema's parts often meet, and answers often lie on a bound."""

    NUMBERS = (0, 1, -1, 2, 10, 99, 0.5, -0.5, 0.1, 1e-7, -12.75, 2**53 + 1, 1234567890123456789, -(2**63), 1e21)
    STRINGS = ("", "a", "ab", "1", "null", "True", 'é"\\', "a\nb", "\x7f")
    NAMES = ("a", "b", "ab", "é", "a b")
    PATTERNS = ("^a", "b$", "^[0-9]{2}$", "^(a|bc)+$", "a|^b", "^.*$")
    TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def whole(self):
        return argument(self.schema(2)) | {"$defs": {"shared": self.typed(1)}}

    def schema(self, depth):
        combined = self.rng.choice(["anyOf", "oneOf", "allOf"])
        makers = [lambda: self.typed(depth)] * 6 + [
            lambda: {"const": self.value(2)},
            lambda: {"enum": self.several(lambda: self.value(1))},
            lambda: self.typed(0) | {"enum": [*self.NUMBERS, *self.STRINGS]},
            lambda: {"$ref": "#/$defs/shared"},
            lambda: self.rng.choice([True, True, False]),
        ]
        if depth > 0:
            makers += [lambda: {combined: self.several(lambda: self.schema(depth - 1))}] * 2
            makers += [lambda: self.overlaid(combined, depth - 1)] * 2
        return self.rng.choice(makers)()

    def overlaid(self, combined, depth):
        """Several schemas that all speak of one type."""
        kind = self.rng.choice(self.TYPES[2:])
        return self.typed(depth, kind) | {combined: self.several(lambda: self.typed(depth, kind))}

    def typed(self, depth, kind=None):
        kind = kind or self.rng.choice(self.TYPES if depth > 0 else self.TYPES[:5])
        schema = {"type": kind if self.rng.random() < 0.85 else list({kind: 0, self.rng.choice(self.TYPES): 0})}
        keywords = self.keywords(kind, lambda: self.schema(depth - 1))
        return schema | {name: make() for name, make in keywords.items() if self.rng.random() < 0.35}

    def keywords(self, kind, child):
        def one_of(*values):
            return lambda: self.rng.choice(values)

        def counts(noun):
            return {f"min{noun}": one_of(0, 1, 2), f"max{noun}": one_of(0, 1, 2, 3, 5)}

        if kind in ("integer", "number"):
            bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
            # jsonschema divides floats, so it is right only about steps that a float holds exactly.
            return dict.fromkeys(bounds, one_of(*self.NUMBERS)) | {"multipleOf": one_of(1, 3, 10, 0.25, 1.5)}
        if kind == "string":
            return counts("Length") | {"pattern": one_of(*self.PATTERNS)}
        if kind == "array":
            return counts("Items") | {"items": child, "prefixItems": lambda: self.several(child)}
        if kind == "object":
            return counts("Properties") | {
                "properties": lambda: {name: child() for name in self.some(self.NAMES)},
                "required": lambda: self.some(self.NAMES),
                "additionalProperties": lambda: self.rng.random() < 0.5 and child(),
                "patternProperties": lambda: {pattern: child() for pattern in self.some(self.PATTERNS)},
            }
        return {}

    def value(self, depth):
        if depth == 0 or self.rng.random() < 0.7:
            return self.rng.choice([None, True, False, *self.NUMBERS, *self.STRINGS])
        if self.rng.random() < 0.5:
            return self.several(lambda: self.value(depth - 1))
        return {name: self.value(depth - 1) for name in self.some(self.NAMES)}

    def several(self, make):
        return [make() for _ in range(self.rng.randint(1, 3))]

    def some(self, values):
        return self.rng.sample(values, self.rng.randint(1, 3))


def test_a_random_schema_is_kept_or_refused(model):
    answered = 0
    for seed in range(ROUNDS):
        schema = RandomSchemas(seed).whole()
        try:
            answers = model.answers(schema, 6, seed)
        except openai.BadRequestError as error:
            assert "cannot be enforced" in error.message, schema
            continue
        assert_fit(answers, schema)
        answered += bool(answers)
    # Many of the others contradict themselves.
    assert answered > ROUNDS / 2


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        {"type": "number", "minimum": 0.9999999999999999, "exclusiveMaximum": 1},
        {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1},
        {"const": 1234567890123456789},
        {"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": False, "minProperties": 1},
        {"enum": ["1", 2, "null", {"a": "3"}]},
        {"type": "integer", "format": "int64", "minimum": -9223372036854776000, "maximum": 9223372036854776000},
        {"type": "string", "format": "ipv4", "pattern": "^(?!0)"},
        {"type": "string", "pattern": "^(?=.*1)(?!0|2)[0-3]{2}$"},
        {"allOf": [{"type": "string"}, {"const": "12"}]},
    ],
    ids=json.dumps,
)
def test_a_schema_is_kept_at_its_edges(model, schema):
    answers = model.answers(argument(schema), 40)
    assert len(answers) > 20
    assert_fit(answers, argument(schema))


def test_min_properties_is_refused_where_one_key_twice_would_meet_it(model):
    with pytest.raises(openai.BadRequestError, match="minProperties"):
        model.answers(argument({"type": "object", "minProperties": 2}), 1)


BITS = [0, 1]
SMALL_VALUES = [
    *range(-20, 20),
    *(list(items) for length in range(4) for items in itertools.product(BITS, repeat=length)),
    *(dict.fromkeys(names, 0) for length in range(4) for names in itertools.combinations("abc", length)),
]
ZEROS = {"type": "object", "properties": {name: {"const": 0} for name in "abc"}, "additionalProperties": False}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "exclusiveMinimum": -3, "maximum": 11.5},
        {"type": "integer", "minimum": -7, "exclusiveMaximum": 12, "multipleOf": 3},
        {"type": "array", "prefixItems": [{"const": 1}], "items": {"enum": BITS}, "maxItems": 3},
        ZEROS | {"required": ["b"]},
        ZEROS | {"minProperties": 1, "maxProperties": 2},
    ],
    ids=json.dumps,
)
def test_every_value_that_fits_can_be_the_answer(model, schema):
    expected = {json.dumps(value) for value in SMALL_VALUES if Draft202012Validator(schema).is_valid(value)}
    answers = (answer["x"] for seed in range(0, 2000, 100) for answer in model.answers(argument(schema), 100, seed))
    seen = set()
    for answer in answers:
        seen.add(json.dumps(answer))
        if seen >= expected:
            break
    assert seen == expected


class Unit(enum.StrEnum):
    CELSIUS = "C"
    FAHRENHEIT = "F"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float = pydantic.Field(gt=0)


class Tree(pydantic.BaseModel):
    label: str | None = None
    children: list["Tree"] = []


class Booking(pydantic.BaseModel):
    id: uuid.UUID
    day: datetime.date
    unit: Unit = Unit.CELSIUS
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    place: tuple[float, float]
    prices: dict[str, int]


class Account(pydantic.BaseModel):
    id: pydantic.UUID4
    home: Path
    password: pydantic.SecretStr
    limits: dict[Unit, bool]
    serial: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)


class Tagged(pydantic.BaseModel):
    tags: set[Annotated[str, pydantic.Field(pattern="^[ab]$")]] = pydantic.Field(min_length=2, max_length=2)


def test_pydantic_reads_the_answers_to_its_own_types(model):
    answers = model.answers(Account.model_json_schema(), 20)
    assert len([Account.model_validate(answer) for answer in answers]) > 10


def test_a_set_needs_no_strictness_and_never_comes_back_with_a_repeat_as_a_format(model):
    outcomes = set()
    for seed in range(40):
        try:
            answers = model.answers(Tagged.model_json_schema(), 1, seed, strict=False)
            outcomes |= {len(set(answer["tags"])) for answer in answers}
        except openai.InternalServerError as error:
            outcomes.add("does not fit its schema" in error.message and "failed")
    # A tool's arguments are the client's to judge.
    assert outcomes == ({2, "failed"} if model.spelling == "format" else {1, 2})


@vercel_sdk.needs_vercel_sdk
def test_what_zod_writes_is_enforced(model):
    for name, schema in vercel_sdk.run("schemas.js").items():
        answers = model.answers(schema, 20)
        assert len(answers) > 5, name
        assert_fit(answers, schema)


SAFE_INTEGER = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
ORDINARY = {
    "pydantic": Booking.model_json_schema(),
    "recursive": Tree.model_json_schema(),
    "strict": openai.pydantic_function_tool(Dog)["function"]["parameters"],
    "zod": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "offset": SAFE_INTEGER,
            "env": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}},
            "timeout": {"type": "number", "exclusiveMinimum": 0, "maximum": 1.7976931348623157e308, "default": 30},
            "again": {"$ref": "#/properties/offset"},
        },
        "required": ["offset", "env", "timeout"],
        "additionalProperties": False,
    },
    "no arguments": {"type": "object", "properties": {}},
    "loose": {"type": "object", "properties": {"q": {"description": "Anything", "x-order": 1}}, "required": ["q", "r"]},
    "wide": {"type": "object", "properties": {f"p{index}": {"type": "boolean"} for index in range(1000)}},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_what_ordinary_clients_send_is_kept(model, name):
    answers = model.answers(ORDINARY[name], 8)
    assert answers
    assert_fit(answers, ORDINARY[name])
