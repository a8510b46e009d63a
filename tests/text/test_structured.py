"""Structured output on the schemas that libraries write, and on every kind of tokenizer."""

import datetime
import decimal
import enum
import json
import pathlib
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.serving import body, user
from tokenmill.grammar.banned import BannedStrings, Spellings
from tokenmill.text.tokenizer import Tokenizer

Small = Annotated[int, pydantic.Field(ge=0, le=9)]
# A random model would hardly ever close a string or a list.
CLOSING = {str(tiny.token(piece)): 5 for piece in ("<0x22>", "<0x7D>", "]", "<0x5D>", ",")}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Small = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


def replies(client, schema, count=6):
    grammar = {"type": "json", "value": schema}
    options = {"do_sample": True, "seed": 0, "num_return_sequences": count, "logit_bias": CLOSING}
    details = client.details(user("a"), grammar=grammar, max_new_tokens=300, **options)
    texts = [s["generated_text"] for s in details["sequences"] if s["finish_reason"] == "eos_token"]
    assert texts
    return texts, [each for each in details["warnings"] if "schema" in each]


@pytest.mark.parametrize(
    ("kind", "unenforced"),
    [
        (Cat, None),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], None),
        (pydantic.UUID4, None),
        (dict[Colour, bool], None),
        (dict[Annotated[str, pydantic.Field(pattern="^k[0-9]$")], bool], None),
        (tuple[Small, datetime.time], None),
        (Annotated[set[Small], pydantic.Field(max_length=1)], "uniqueItems"),
        (pathlib.Path, "the format path"),
    ],
    ids=str,
)
def test_pydantics_types_come_back_valid(small, kind, unenforced):
    model = pydantic.create_model("Reply", value=kind)
    texts, warnings = replies(small, model.model_json_schema())
    assert warnings == (
        [f"This part of the schema is not enforced: {unenforced}."] * bool(unenforced)
    )
    for text in texts:
        assert list(json.loads(text)) == ["value"]
        model.model_validate_json(text, extra="forbid")


def test_a_decimal_is_taken(small):
    assert replies(small, pydantic.TypeAdapter(decimal.Decimal).json_schema())[0]


FLAG = {"type": "boolean"}
NAMED = {"properties": {"name": FLAG}, "required": ["name"]}
AGED = {"type": "object", "properties": {"age": FLAG}, "required": ["age"]}


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (NAMED, {"name"}),
        ({"properties": {"name": FLAG}, "required": ["name", "more"]}, {"name", "more"}),
        ({"allOf": [NAMED, AGED]}, {"name", "age"}),
        ({"$ref": "#/$defs/a", "$defs": {"a": AGED}, **NAMED}, {"name", "age"}),
        ({"anyOf": [AGED], **NAMED}, {"name", "age"}),
        ({"properties": {"name": {"anyOf": [{"not": {}}, FLAG]}}, "required": ["name"]}, {"name"}),
        ({"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0}, set()),
    ],
)
def test_an_object_has_its_declared_keys(small, schema, keys):
    texts, warnings = replies(small, schema)
    for text in texts:
        jsonschema.validate(value := json.loads(text), schema)
        assert (set(value), warnings) == (keys, [])


def test_more_keys_come_only_where_the_schema_allows_them(small):
    texts, _ = replies(small, NAMED | {"additionalProperties": FLAG}, count=32)
    assert any(len(json.loads(text)) > 1 for text in texts)


@pytest.mark.parametrize(
    ("schema", "word"),
    [
        ({"type": "string", "pattern": "^(?!a)[a-c]$"}, "the pattern"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "maximum": 2**70}, "the maximum"),
    ],
)
def test_what_is_not_enforced_is_a_warning_or_under_strict_a_refusal(small, schema, word):
    def ask(**options):
        endless = {"type": "array", "items": schema, "minItems": 40}  # so that no value is whole
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": endless} | options}
        return small.post("/v1/completions", json={"prompt": "a", "response_format": wanted})

    lenient, strict = ask(), ask(strict=True)
    assert word in lenient.json()["warnings"][0]
    assert lenient.headers["x-tokenmill-warnings"] == str(len(lenient.json()["warnings"]))
    assert (strict.status_code, word in strict.text) == (400, True)
    assert strict.json()["error"]["param"] == "response_format"


CHOICES = ["red (dark)", "a.b|c"]


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": CHOICES},
        {"structured_outputs": {"choice": CHOICES}},
        {"guided_regex": r"red \(dark\)"},
        {"structured_outputs": {"regex": r"a\.b\|c"}},
        {"guided_json": {"enum": CHOICES}},
        {"structured_outputs": {"json": json.dumps({"enum": CHOICES})}},
        {"json_schema": {"enum": CHOICES}},
    ],
    ids=str,
)
def test_the_names_of_other_servers(small, fields):
    reply = small.ok("/v1/chat/completions", {"messages": user("a"), "n": 8, "seed": 0} | fields)
    assert {choice["message"]["content"].strip('"') for choice in reply["choices"]} <= {*CHOICES}


@pytest.mark.parametrize("inputs", ["a", user("a")], ids=["continued", "new"])
def test_a_regex_holds_for_the_text_as_it_is_shown(small, inputs):
    for pattern in (" tea", "tea", "  a"):
        assert small.text(inputs, grammar={"type": "regex", "value": pattern}) == pattern


@pytest.mark.parametrize("kind", ["t5", "marian", "nllb", "m2m100", "mbart50", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_on_a_seq2seq_tokenizer(shared, checkpoint, translator, kind, beams):
    folder = checkpoint(kind) if kind == "bart" else translator(kind)
    client, options = shared(folder, quantize="none"), {"num_beams": beams, "max_new_tokens": 40}
    options |= dict(zip(("src_lang", "tgt_lang"), tiny.LANGUAGES.get(kind, ()), strict=False))
    text = client.text("the rain", grammar={"type": "regex", "value": "(red|green) tea"}, **options)
    assert text in ("red tea", "green tea")
    number = {"type": "json", "value": {"type": "integer", "minimum": 10, "maximum": 99}}
    assert re.fullmatch(r"\d\d", client.text("the rain", grammar=number, **options))


def test_a_character_that_the_vocabulary_lacks_is_named_as_the_cause(shared):
    client = shared("google-t5/t5-small", quantize="none")
    assert "vocabulary has no token" in client.refusal(
        "a", grammar={"type": "json", "value": NAMED}
    )
    assert (
        client.text(
            "translate English to German: Yes", grammar={"type": "regex", "value": "Ja|Nein"}
        )
        == "Ja"
    )


@pytest.fixture(scope="module")
def spellings():
    return Spellings(Tokenizer(tiny.tokenizer()), tiny.VOCABULARY)


texts = st.lists(st.sampled_from(["t", "e", "a", " ", "é", "he"]), min_size=1, max_size=4).map(
    "".join
)


@given(st.lists(texts, min_size=1, max_size=3), texts, st.booleans())
def test_exactly_the_tokens_that_complete_a_banned_string_are_ruled_out(
    spellings, strings, text, cut
):
    state, so_far = BannedStrings(spellings, strings, [tiny.EOS]).start(), b""
    tokens = tiny.tokenizer().encode(text)
    for token in tokens[: len(tokens) - cut]:
        texts = [so_far + each.encode("latin-1") for each in spellings.texts]
        expected = [not any(string.encode() in each for string in strings) for each in texts]
        assert state.allowed().tolist() == expected
        if not expected[token]:
            break
        state, so_far = state.after(token), texts[token]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}])
def test_banned_strings_ban_by_text_and_masks_by_token(real, mode):
    prompt = 'He said "yes", "no", "never'
    assert "," in real.text(prompt, mask_tokens=[","], **mode)
    assert "," not in real.text(prompt, banned_strings=[","], **mode)
    request = {"prompt": "The capital of France is", "temperature": 0, "bad_words": ["aris"]}
    assert "aris" not in real.ok("/v1/completions", request)["choices"][0]["text"]


def test_banned_strings_and_a_grammar_hold_together(small):
    grammar = {"type": "regex", "value": "[ab]{8}"}
    assert small.text("a", grammar=grammar, banned_strings=["aa", "bb"]) in ("ab" * 4, "ba" * 4)
    cut = small.post("/generate", json=body("a", grammar=grammar, max_new_tokens=2))
    assert cut.headers["x-tokenmill-warnings"] == "1"
