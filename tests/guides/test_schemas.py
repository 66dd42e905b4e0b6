"""Whatever a model draws under a schema, at temperature 1, is valid under that schema."""

import datetime
import decimal
import enum
import json
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from radixmesh.mesh.v1.scheduler_pb2 import END_REASON_STOP_TOKEN
from tests.guides.conftest import END
from tests.support.replica import Replica, order

KEYS = ["a", "name", "größe", "名前", "ключ", "😀", 'a"b\\', "with space", "", "$ref", "format"]
FORMATS = ["date-time", "time", "date", "duration", "email", "ipv4", "ipv6", "uuid", "uri"]
PATTERNS = [r"^\d{3}-[A-Z]{2}$", "^(ab|é)+$", "x", r"^\w{1,5}$", r'^["\\/]{2}$', "^[α-ω]{1,3}"]  # noqa: RUF001


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def fields():
        keys = rng.sample(KEYS, rng.randint(1, 3))
        required = rng.sample(keys, rng.randint(0, len(keys)))
        return {"properties": {key: inner() for key in keys}, "required": required}

    def variant(name):
        properties = {"kind": {"const": name}, "value": inner()}
        return {"type": "object", "properties": properties, "required": ["kind", "value"]}

    low = rng.randint(-50, 50)
    leaves = [
        lambda: {
            "type": rng.choice(["string", "integer", "number", "boolean", ["string", "null"]])
        },
        lambda: {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 6)},
        lambda: {"type": "string", "format": rng.choice(FORMATS)},
        lambda: {"type": "string", "pattern": rng.choice(PATTERNS)},
        lambda: {"type": "integer", "minimum": low, "maximum": low + 99, "multipleOf": 7},
        lambda: {"type": "number", "exclusiveMinimum": low / 4, "maximum": low / 4 + 1.5},
        lambda: {"enum": rng.sample([*KEYS, 1, 2.5, None, True, [1], {"é": "\n"}], 3)},
        lambda: {"$ref": rng.choice(["#/$defs/tree", "#/$defs/chain"])},
    ]
    compounds = [
        lambda: {"type": "object", **fields()},
        lambda: {"type": "object", **fields(), "additionalProperties": inner()},
        lambda: {"type": "object", "patternProperties": {"^x": inner()}, **fields()},
        lambda: {"type": "array", "items": inner(), "minItems": rng.randint(0, 2), "maxItems": 3},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"oneOf": [variant("one"), variant("two")]},
        lambda: {"allOf": [variant("one"), {"properties": {"b": inner()}, "required": ["b"]}]},
    ]
    return rng.choice(compounds if depth > rng.random() * 2 else leaves)()


DEFINITIONS = {
    "tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
    "chain": {
        "type": "object",
        "properties": {"next": {"anyOf": [{"$ref": "#/$defs/chain"}, {"type": "null"}]}},
        "required": ["next"],
    },
}


class Colour(enum.Enum):
    RED = "red"
    GRÜN = "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, pydantic.Field(ge=0, le=9)]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    colour: Colour | None = None


DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?![-.]*$)[-\d.]*$"}]}
"""As some versions of Pydantic write it."""
PYDANTIC = [
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    Cat,
    tuple[int, Colour],
    dict[str, bool],
    dict[Colour, int],
    dict[Annotated[str, pydantic.Field(pattern="^k[0-9]$")], int],
    dict[Annotated[str, pydantic.Field(max_length=3)], int],
    set[Colour],
    set[bool],
    pydantic.create_model("Tagged", tags=(set[str] | None, ...), ids=(frozenset[int], ...)),
    dict[Literal["a"], int],
    Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)],
    Annotated[decimal.Decimal, pydantic.WithJsonSchema(DECIMAL)],
    datetime.date,
    uuid.UUID,
    pydantic.UUID4,
    pydantic.IPvAnyAddress,
    pydantic.SecretStr,
    pydantic.PositiveFloat,
    bytes,
]

SAFE = 2**53 - 1
ZOD = [
    {"type": "integer", "minimum": -SAFE, "maximum": SAFE},
    {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w'+.-]+@[a-zA-Z0-9.-]+$"},
    {"type": "string", "format": "duration", "pattern": r"^P(?=\d|T\d)[\dYMWDTHS]+$"},
    {"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38},
    {
        "type": "object",
        "propertyNames": {"type": "string", "format": "cuid2", "pattern": "^[0-9]$"},
    },
    {"type": "string", "format": "starts_with", "pattern": "^a.*"},
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}},
    {
        "type": "object",
        "propertyNames": {"type": "string", "enum": ["a", "b"]},
        "additionalProperties": {"type": "boolean"},
        "required": ["a", "b"],
    },
    {"anyOf": [{"anyOf": [{"not": {}}, {"type": "boolean"}]}, {"type": "null"}], "default": None},
    {"type": "object", "properties": {"up": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}},
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"$ref": "#/definitions/a"}, {"type": "null"}],
        "minItems": 2,
        "maxItems": 2,
        "definitions": {"a": {"type": "boolean", "description": "A", "readOnly": True}},
    },
]
"""In the forms that Zod 4 and zod-to-json-schema write."""


@pytest.fixture(scope="module")
def draw(folder, tokenizer, grammar):
    replica = Replica(folder, device="cpu", dtype="float32", max_total_tokens=32768)
    # Else random weights would seldom end a value.
    bias = {END: 2, **dict.fromkeys(b'"@', 5), **dict.fromkeys(b"]},.", 2)}

    def draw(schemas):
        """The text of each that ends, after checking it."""
        guides = [{"grammar": grammar(json_schema=json.dumps(each))} for each in schemas]
        fields = {"temperature": 1, "logit_bias": bias, "stop_token_ids": [END]}
        orders = [order([1], 250, seed=n, guide=each, **fields) for n, each in enumerate(guides)]
        texts = {}
        for n, answer in enumerate(replica.run(*orders, may_fail=True)):
            assert not answer.ended.message, schemas[n]
            if answer.ended.reason == END_REASON_STOP_TOKEN:
                texts[n] = tokenizer.decode(answer.tokens[:-1], skip_special_tokens=False)
                kind = jsonschema.validators.validator_for(schemas[n])
                kind(schemas[n], format_checker=kind.FORMAT_CHECKER).validate(json.loads(texts[n]))
        return texts

    return draw


def test_random_schemas(draw):
    rng = random.Random(0)
    schemas = [random_schema(rng, 2) | {"$defs": DEFINITIONS} for _ in range(280)]
    assert len({json.dumps(schemas[n]) for n in draw(schemas)}) > 200


def test_schemas_as_pydantic_writes_them(draw):
    adapters = [pydantic.TypeAdapter(kind) for kind in PYDANTIC] * 3
    texts = draw([adapter.json_schema() for adapter in adapters])
    assert len({n % len(PYDANTIC) for n in texts}) == len(PYDANTIC)
    for n, text in texts.items():
        adapters[n].validate_json(text)


def test_schemas_as_zod_writes_them(draw):
    assert len({n % len(ZOD) for n in draw(ZOD * 3)}) == len(ZOD)
