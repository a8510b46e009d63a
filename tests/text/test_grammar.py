"""What a compiled grammar allows, token by token."""

import copy
import json
from functools import cache
from random import Random

import jsonschema
import numpy as np
import pytest
import transformers

from tests import tiny
from tests.tools.generated import Schemas
from tokenmill.errors import InvalidRequestError
from tokenmill.grammar.compiler import GrammarCompiler, grammar_source
from tokenmill.text.tokenizer import Tokenizer

FLAG, TEXT = {"type": "boolean"}, {"type": "string"}
ADDED = ["<b>", "▁▁", "<think>"]  # ordinary text, though each is a token of its own


@cache
def vocabulary():
    pretrained = copy.deepcopy(tiny.tokenizer())
    pretrained.add_tokens([transformers.AddedToken(each, normalized=False) for each in ADDED])
    pretrained.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer = Tokenizer(pretrained)
    return tokenizer, GrammarCompiler(tokenizer, tokenizer.size)


def compiled(value, kind="json"):
    return vocabulary()[1].compile(grammar_source(kind, value), drops_space=False)


def after(grammar, text):
    """The state after a text; None if it is ruled out."""
    state = grammar.start([tiny.EOS])
    for token in vocabulary()[0].encode(f"<s>{text}", add_special_tokens=False)[1:]:
        if not state.allowed()[token]:
            return None
        state = state.after(token)
    return state


def takes(grammar, value):
    state = after(
        grammar, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )
    return bool(state and state.allowed()[tiny.EOS])


def record(required, *keys):
    return {"properties": dict.fromkeys(keys, FLAG), "required": list(required)}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("keys", "is_taken"),
    [
        *((each, True) for each in ("ra", "nrab", "ran", "rbna", "rnba")),
        *((each, False) for each in ("ar", "bra", "r", "na", "rraa", "nran", "rabb", "rax")),
    ],
)
def test_an_optional_key_may_come_late_but_none_before_a_required_one(keys, is_taken, nested):
    schema = record("ra", "n", "r", "b", "a")
    text = "{" + ", ".join(f'"{key}": true' for key in keys) + "}"
    if nested:
        schema, text = {"items": {"$ref": "#/$defs/a"}, "$defs": {"a": schema}}, f"[{text}]"
    assert takes(compiled(schema), text) == is_taken


def test_a_wide_answer_has_no_key_twice():
    keys = [f"k{n}" for n in range(100)]
    grammar = compiled(record(["k0"], *keys))
    assert takes(grammar, dict.fromkeys(keys, True))
    assert takes(grammar, dict.fromkeys(["k0", "k70", "k40", "k99", "k1"], True))
    for key in ("k1", "k99"):
        assert not takes(grammar, f'{{"k0": true, "{key}": true, "{key}": true}}')


@pytest.mark.parametrize("count", range(5))
def test_the_number_of_keys_is_held(count):
    grammar = compiled(record("a", *"abcd") | {"minProperties": 2, "maxProperties": 3})
    assert takes(grammar, dict.fromkeys("adcb"[:count], True)) == (count in (2, 3))
    assert not grammar.unenforced


@pytest.mark.parametrize(
    ("schema", "notes"),
    [
        ({"oneOf": [TEXT, FLAG]}, []),
        ({"oneOf": [{"const": f"c{n}", "title": "A"} for n in range(300)]}, []),
        ({"oneOf": [record("a", "a", "b"), record("c", "c")]}, []),
        ({"oneOf": [record("", "a"), record("", "b")]}, ["that only one of oneOf fits"]),
        ({"oneOf": [{"const": "a"}, {"enum": ["b", "a"]}]}, ["that only one of oneOf fits"]),
        ({"type": "array", "uniqueItems": True, "contains": TEXT}, ["uniqueItems", "contains"]),
        (TEXT | {"format": "path"}, ["the format path"]),
        (TEXT | {"not": {"const": "a"}}, ["not"]),
    ],
)
def test_beside_optional_keys_what_is_not_enforced_is_still_named(schema, notes):
    grammar = compiled({"properties": {"first": FLAG, "second": FLAG, "third": schema}})
    assert (grammar.unenforced, takes(grammar, {"second": True, "first": True})) == (notes, True)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (TEXT | {"pattern": "("}, r"used: regex parse error: .* unclosed group$"),
        ({"type": "text"}, "used: Invalid type: text$"),
        ({"$ref": "#/nowhere"}, "'/nowhere' does not exist$"),
    ],
)
def test_beside_optional_keys_a_wrong_schema_is_refused_in_its_own_terms(schema, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        compiled({"properties": {"a": schema}})


def test_a_schema_whose_unions_multiply_is_left_to_llguidance():
    unions = [{"anyOf": [{"type": "integer", "minimum": n}, {"type": "null"}]} for n in range(40)]
    grammar = compiled({"properties": {"a": {"allOf": unions}}})
    assert [takes(grammar, {"a": each}) for each in (38, 39, None)] == [False, True, True]


def test_rows_that_share_a_matcher_each_get_their_own_mask():
    def pair(first, *others):
        keys = {first: {"const": 1}, "text": TEXT | {"maxLength": 1}} | dict.fromkeys(others, FLAG)
        return {"properties": keys, "required": list(keys)}

    grammar = compiled({"anyOf": [pair("a", "more"), pair("b")]})
    alone = [after(grammar, f'{{"{key}": 1, "text": "x"') for key in "ab"]
    shared = grammar.start([tiny.EOS]).parser
    for state in alone * 2:
        assert (shared.allowed_after(state.tokens) == state.allowed()).all()


def test_rows_in_a_random_walk_finish_with_values_that_fit():
    random, finished = np.random.default_rng(0), 0
    tokenizer = vocabulary()[0]
    ending = [tokenizer.token_text(token)[:1] in '",]}' for token in range(tokenizer.size)]
    for seed in range(40):
        schema, _ = Schemas(Random(seed)).parameters()
        grammar = compiled(schema)
        rows = [grammar.start([tiny.EOS])] * 4
        for _ in range(150):
            waiting, rows = rows, []
            for row in waiting:
                weights = row.allowed() * np.where(ending, 30, 1)
                token = int(random.choice(len(weights), p=weights / weights.sum()))
                if token == tiny.EOS:
                    jsonschema.validate(json.loads(tokenizer.decode(row.tokens)), schema)
                    finished += 1
                else:
                    rows.append(row.after(token))
    assert finished > 80


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [(".*", ADDED), ("<b>|x", ["<b>"]), (" +", ["▁▁"]), (r"\S+", ["<b>", "<think>"]), (" ?a", [])],
)
def test_an_added_token_is_text_unless_it_is_special(pattern, allowed):
    mask, ids = after(compiled(pattern, "regex"), "").allowed(), vocabulary()[0].pretrained.vocab
    assert [each for each in [*ADDED, "<|turn|>"] if mask[ids[each]]] == allowed


def test_forced_text_may_have_added_tokens():
    assert takes(compiled({"const": "<b>a<think>"}), '"<b>a<think>"')
