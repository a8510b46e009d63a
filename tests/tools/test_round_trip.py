"""Whatever a template writes for a valid call, the grammar allows and the reader gives back."""

import json
import subprocess
import sys
from functools import cache
from random import Random

import jsonschema
import numpy as np
import pytest

from tests import tiny
from tests.serving import user
from tests.tools.generated import RULED, TEXTS, Schemas
from tests.tools.habits import HABITS
from tests.tools.models import tokenizer_of
from tokenmill.chat.calls import calls_in
from tokenmill.chat.formats import Calls, Layout
from tokenmill.chat.grammar import response_grammar
from tokenmill.chat.probe import probe_format
from tokenmill.chat.regions import stages_for
from tokenmill.chat.tools import Tool, Toolbox
from tokenmill.grammar import trial
from tokenmill.grammar.cache import TRIAL_BYTES
from tokenmill.grammar.compiler import GrammarCompiler
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.transcript import Part

each_habit = pytest.mark.parametrize("name", HABITS)
TEXT, FLAG, NULL = {"type": "string"}, {"type": "boolean"}, {"type": "null"}


class Writer:
    """A model that writes what its template does."""

    def __init__(self, pretrained, ends):
        self.tokenizer, self.ends = Tokenizer(pretrained), ends
        self.format = probe_format(self.tokenizer, ends).calls
        self.compiler = GrammarCompiler(self.tokenizer, self.tokenizer.size)

    def hold_to(self, parameters, required=False, others=()):
        tools = Toolbox([], [Tool.of("act", parameters, False), *others], required, parallel=True)
        lead = required or not self.format.tag
        self.layout = Layout(calls=Calls(tools, self.format, lead, not required))
        self.source = response_grammar(self.layout, None, self.compiler.markers, False)
        self.grammar = self.compiler.compile(self.source, False)
        return self

    def text(self, calls):
        made = [{"id": "a" * 9, "function": {"name": "act", "arguments": each}} for each in calls]
        turns = [*user("a"), {"role": "assistant", "content": "", "tool_calls": made}]
        render = self.tokenizer.pretrained.apply_chat_template
        prompt = render(turns[:1], tokenize=False, add_generation_prompt=True)
        return render(turns, tokenize=False).removeprefix(prompt).removesuffix("</s>").lstrip()

    def tokens(self, text):
        return self.tokenizer.encode(f"<s>{text}", add_special_tokens=False)[1:]

    def refused(self, text):
        """The text from the first token on that the grammar rules out; None if there is none."""
        state, tokens = self.grammar.start(self.ends), [*self.tokens(text), self.ends[0]]
        for place, token in enumerate(tokens):
            if not state.allowed()[token]:
                return self.tokenizer.decode(tokens[place:])
            state = state.after(token)
        return None

    def read(self, tokens):
        """The arguments of each call, from text that comes a character at a time."""
        parts, waiting = [], b""
        for token in [*tokens, None]:
            if token is None or token in self.tokenizer.special:
                parts += [Part("text", character) for character in waiting.decode()]
                parts += [] if token is None else [Part("marker", self.tokenizer.token_text(token))]
                waiting = b""
            else:
                waiting += self.tokenizer.token_bytes(token)
        for stage in stages_for(self.layout):
            parts = [each for part in parts for each in stage.feed(part)] + stage.finish()
        functions = [call.function for call in calls_in(parts)]
        return [json.loads(each.arguments, object_pairs_hook=once_each) for each in functions]

    def round_trip(self, text):
        assert self.refused(text) is None, text
        return self.read(self.tokens(text))


def once_each(members):
    assert len(dict(members)) == len(members)
    return dict(members)


def alike(one, other):
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


@cache
def writer(name):
    return Writer(tokenizer_of(HABITS[name]), [tiny.EOS])


def schemas_for(model, seed):
    """Without the few strings that a format cannot tell from others."""
    form, texts, ruled = model.format.key_values, TEXTS, RULED
    if form and not form.escapes_quotes:  # a backslash is taken for an escape
        texts = [each for each in TEXTS if "\\" not in each]
    return Schemas(Random(seed), texts, ruled)


def check_round_trip(model, seed):
    parameters, draw = schemas_for(model, seed).parameters()
    model.hold_to(parameters, required=seed % 2)
    calls = [draw() for _ in range(2 if model.format.between else 1)]
    text = model.text(calls)
    for written, read in zip(calls, model.round_trip(text), strict=True):
        jsonschema.validate(written, parameters)
        if not alike(written, read):  # as 42 and "42" are, where both fit and both are written 42
            jsonschema.validate(read, parameters)
            assert model.text([read]) == model.text([written])


@each_habit
def test_what_a_template_writes_is_allowed_and_read_back(name):
    for seed in range(40):
        check_round_trip(writer(name), seed)


@each_habit
def test_whatever_is_allowed_is_read_as_arguments_that_fit(name):
    model, random, finished = writer(name), np.random.default_rng(0), 0
    texts = [model.tokenizer.token_text(token) for token in range(model.tokenizer.size)]
    leaning = np.array([40.0 if each[:1] in "\"'<>,]})\n" else 1 for each in texts])
    leaning[tiny.EOS] = 1000
    for seed in range(30):
        parameters, draw = schemas_for(model, seed).parameters()
        state = model.hold_to(parameters, required=True).grammar.start(model.ends)
        script = model.tokens(model.text([draw()]))
        for _ in range(400):
            weights = leaning * state.allowed()
            # It keeps to a valid call for the most part, and finds its way back to the delimiters.
            wishes = [each for each in script[len(state.tokens) :][:1] if weights[each]]
            if wishes and random.random() < 0.97:
                token = wishes[0]
            else:
                token = random.choice(len(weights), p=weights / weights.sum())
            if token == tiny.EOS:
                finished += 1
                calls = model.read(state.tokens)
                assert calls
                for arguments in calls:
                    jsonschema.validate(arguments, parameters)
                break
            state = state.after(int(token))
    assert finished > 3


def arguments(required=(), **properties):
    return {"properties": properties, "required": list(required)}


def with_key_twice(model, value):
    """The text of a call whose key `twice` has the name of its first key."""
    return model.text([value]).replace("twice", next(iter(value)))


@each_habit
def test_a_required_key_must_come_and_none_can_come_twice(name):
    inner = arguments(["p2"], p1=FLAG, p2=FLAG)
    model = writer(name).hold_to(arguments(["k2"], k1=FLAG, k2=FLAG, k3=inner), required=True)
    assert model.refused(model.text([{"k3": {"p2": True}, "k2": True}])) is None
    for wrong in ({}, {"k1": True}, {"k2": True, "k3": {"p1": True}}, {"k2": True, "k4": True}):
        assert model.refused(model.text([wrong]))
    assert model.refused(with_key_twice(model, {"k2": True, "twice": True}))
    assert model.refused(with_key_twice(model, {"k1": True, "k2": True, "twice": True}))


@pytest.mark.parametrize("name", ["hermes", "xml", "tagged-strings"])
@pytest.mark.parametrize(
    ("width", "required"), [(30, 30), (64, 20), (64, 64), (65, 0), (100, 40), (300, 3)]
)
def test_a_wide_object_takes_its_keys_in_any_order(name, width, required):
    keys = [f"k{n}x" for n in range(width)]
    needed = Random(0).sample(keys, required)
    model = writer(name).hold_to(arguments(needed, **dict.fromkeys(keys, FLAG)))
    call = dict.fromkeys(Random(1).sample(keys, width), True)
    assert model.round_trip(model.text([call])) == [call]
    for missing in needed[:1] + needed[-1:]:
        assert model.refused(model.text([{key: True for key in call if key != missing}]))


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_the_most_tools_stay_within_the_memory_and_stack_of_a_trial(name):
    def wide(number, width):
        return arguments(**{f"k{n}": TEXT | {"maxLength": number + n} for n in range(width)})

    others = [Tool.of(f"t{number}", wide(number, 30), False) for number in range(127)]
    model, call = writer(name).hold_to(wide(9, 100), others=others), {"k99": "a", "k70": "b"}
    assert model.round_trip(model.text([call])) == [call]
    command = [sys.executable, trial.__file__, "inf", str(TRIAL_BYTES)]
    subprocess.run(command, input=model.source.text.encode(), check=True)


@pytest.mark.parametrize("name", ["xml", "pairs-special", "tagged-strings", "python-quotes"])
@pytest.mark.parametrize("kind", ["string", ["string", "array", "null"]])
def test_a_string_with_a_far_limit_can_come_near_its_closing(name, kind):
    model = writer(name).hold_to(arguments(k={"type": kind, "minLength": 1, "maxLength": 50_000}))
    call = {"k": "null é\n</parameter </is <|q it's 1\n"}
    assert model.round_trip(model.text([call])) == [call]


@pytest.mark.parametrize("name", ["hermes", "xml", "tagged-strings"])
def test_a_hundred_required_keys_all_come(name):
    call = {f"k{n}x": True for n in reversed(range(100))}
    model = writer(name).hold_to(arguments(call, **dict.fromkeys(call, FLAG)))
    assert model.round_trip(model.text([call])) == [call]
    del call["k5x"]
    assert model.refused(model.text([call]))


@pytest.mark.parametrize("name", ["hermes", "xml", "tagged-strings"])
def test_a_repeat_that_no_grammar_can_rule_out_is_dropped(name):
    wide = arguments(**{f"k{n}x": {} for n in range(100)})
    for parameters in (wide, {"additionalProperties": True}):
        model = writer(name).hold_to(parameters)
        text = with_key_twice(model, {"k99x": 1, "k1x": 2, "twice": {"a": [3]}})
        assert model.round_trip(text) == [{"k99x": 1, "k1x": 2}]


@pytest.mark.parametrize(
    ("name", "schema", "written", "read"),
    [
        ("xml", {"anyOf": [TEXT, NULL]}, "null", None),
        ("xml", {"anyOf": [TEXT, NULL]}, "None", "None"),
        ("python-words", {"anyOf": [TEXT, NULL]}, "None", None),
        ("python-words", {"type": ["string", "null"], "minLength": 9}, "None", None),
        ("xml", TEXT, "null", "null"),
        ("xml", {"type": ["string", "integer"]}, "007", "007"),
        ("xml", {"type": ["string", "integer"], "minimum": 10}, "12", 12),
        ("xml", {"type": ["string", "integer"], "minimum": 10}, "7", "7"),
        ("xml", {"type": ["string", "array"], "items": FLAG}, "[true]", [True]),
        ("xml", {"type": ["string", "array"], "items": FLAG}, "[1]", "[1]"),
        (
            "xml",
            {"type": ["string", "array"], "maxLength": 3},
            '["</parameter>"]',
            ["</parameter>"],
        ),
    ],
)
def test_bare_text_is_a_string_unless_the_schema_takes_it_as_more(name, schema, written, read):
    model = writer(name).hold_to(arguments(k=schema))
    assert alike(model.round_trip(model.text([{"k": written}])), [{"k": read}])


@pytest.mark.parametrize("name", ["xml", "pairs-special", "tagged-strings", "python-quotes"])
@pytest.mark.parametrize(
    ("rules", "wrong"),
    [
        ({"maxLength": 3}, "abcd"),
        ({"minLength": 30}, "a"),
        ({"pattern": "^a+$"}, "ab"),
        ({"enum": ["a", "ab"], "minLength": 2}, "a"),
        ({"format": "date"}, "2023-04-31"),
        ({"format": "email"}, "a@b@c"),
        ({"format": "ipv4"}, "1.2.3.256"),
        ({"format": "ipv6"}, "1::2::3"),
        ({"format": "uri"}, "no uri"),
    ],
)
def test_a_string_keeps_its_rules_without_jsons_quotes(name, rules, wrong):
    model = writer(name).hold_to(arguments(k=TEXT | rules), required=True)
    assert model.refused(model.text([{"k": wrong}]))


def test_pythons_escapes_are_read():
    model, text = writer("python-quotes").hold_to(arguments(k=TEXT)), "a\\b\n'\"\0\U000e0001"
    assert model.round_trip(f"<calls>[act(k={text!r})]</calls>") == [{"k": text}]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (r"\ud83d\ude00", "😀"),
        (r"\ud83d\ud83d\ude00\u00e9", r"\ud83d😀é"),
        (r"\ude00 \U0000d83d \ud83d", r"\ude00 \U0000d83d \ud83d"),
    ],
)
def test_half_a_surrogate_pair_is_plain_text(written, read):
    model = writer("python-quotes").hold_to(arguments(k=TEXT))
    assert model.round_trip(f"<calls>[act(k='{written}')]</calls>") == [{"k": read}]


@pytest.mark.parametrize("name", ["llama", "hermes"])
@pytest.mark.parametrize("kind", [{}, {"type": "function"}])
@pytest.mark.parametrize("key", ["parameters", "arguments"])
@pytest.mark.parametrize("spacing", [{}, {"separators": (",", ":")}, {"indent": 4}])
def test_the_json_around_a_call_may_vary(name, kind, key, spacing):
    model, call = writer(name).hold_to(arguments(a=TEXT, b={})), {"b": [1, 2], "a": "x"}
    text = json.dumps(kind | {"name": "act", key: call}, **spacing)
    marked = "<|python_tag|>{}" if name == "llama" else "<tool_call>{}</tool_call>"
    assert model.round_trip(text) == model.round_trip(marked.format(text)) == [call]
    assert model.refused(text.replace('"x"', "5"))
    assert model.round_trip(text.replace("act", "Ada")) == []
