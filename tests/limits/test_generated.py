"""Generated schemas, regular expressions and bodies: none gives a 5xx or a reply that is wrong."""

import json
import re

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.serving import body, user
from tokenmill.protocols.openai.schema import ChatBody, CompletionBody
from tokenmill.service.parameters import Parameters

pytestmark = pytest.mark.slow
with_one_server = settings(suppress_health_check=list(HealthCheck), max_examples=120)

counts = st.sampled_from([0, 1, 2, 5, 1000, 10**9])
regexes = st.recursive(
    st.sampled_from(
        ["a", "tea", ".", "[a-z]", "[^a]", r"\d", "é", "🦩", "", "(", "\\", "^", "(?=a)"]
    ),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("({}){}".format, inner, st.sampled_from("*+?")),
        st.builds("({}){{{},{}}}".format, inner, counts, counts),
    ),
    max_leaves=8,
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
names = st.sampled_from("abc")


def kind(name, **optional):
    return st.fixed_dictionaries({"type": st.just(name)}, optional=optional)


schemas = st.recursive(
    st.one_of(
        kind("string", minLength=counts, maxLength=counts, pattern=regexes),
        kind("integer", minimum=st.integers(), maximum=st.integers(), multipleOf=counts),
        kind("boolean"),
        st.fixed_dictionaries({"enum": st.lists(values, max_size=3)}),
        st.just({"$ref": "#"}),
    ),
    lambda inner: st.one_of(
        kind("array", items=inner, minItems=counts, maxItems=counts),
        kind(
            "object",
            properties=st.dictionaries(names, inner),
            required=st.lists(names, unique=True),
        ),
        st.dictionaries(st.sampled_from(["anyOf", "allOf", "oneOf"]), st.lists(inner, max_size=3)),
    ),
    max_leaves=8,
)


def constrained(client, kind, value):
    """The text, if the grammar was taken and the text finished within it."""
    grammar = {"type": kind, "value": value}
    request = body("a", grammar=grammar, max_new_tokens=40, details=True, do_sample=True, seed=0)
    response = client.post("/generate", content=json.dumps(request))
    if kind == "json" and response.status_code == 424:
        assert "breaks a part of `grammar` that cannot be enforced" in response.text
        return None
    assert response.status_code in (200, 422), response.text
    details = response.json().get("details", {})
    if details.get("finish_reason") != "eos_token":
        return None
    return response.json()["generated_text"]


DANGLING = {"type": "string", "pattern": "a\\"}
TWICE = [{"enum": [{}]}, {"enum": [{}]}]


@pytest.mark.parametrize(
    ("kind", "value", "status", "reason"),
    [
        ("regex", "a\\", 422, "lone backslash"),
        ("json", DANGLING, 422, "lone backslash"),
        ("json", {"properties": {"a": DANGLING}}, 422, "lone backslash"),
        ("json", {"patternProperties": {"a\\": {}}}, 422, "lone backslash"),
        ("json", {"allOf": [], "oneOf": TWICE}, 424, "`oneOf`"),
        ("json", {"$defs": {"0": {"minLength": -1}}, "oneOf": TWICE}, 424, "`oneOf`"),
        ("json", {"not": {"$ref": "#/nowhere"}, "enum": [{}]}, 424, "malformed"),
    ],
)
def test_a_malformed_grammar_gets_no_wrong_reply(wide, kind, value, status, reason):
    response = wide.client.post("/generate", json=body("a", grammar={"type": kind, "value": value}))
    assert (response.status_code, reason in response.text) == (status, True), response.text


def test_regular_expressions(wide):
    matched = set()

    @with_one_server
    @given(regexes)
    def check(pattern):
        with wide.capped():
            text = constrained(wide.client, "regex", pattern)
        if text is not None and "1000000000" not in pattern:
            assert re.fullmatch(pattern, text)
            matched.add(pattern)

    check()
    assert len(matched) >= 15  # most of the others are rightly refused, or too long to finish


def test_schemas(wide):
    fitted = set()

    @with_one_server
    @given(schemas)
    def check(schema):
        with wide.capped():
            text = constrained(wide.client, "json", schema)
        if text is not None and "$ref" not in str(schema):  # the validator would loop
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
            fitted.add(str(schema))

    check()
    assert len(fitted) >= 15


def fields(model):
    usual = st.sampled_from([1, 2, 0.5, True, "a", ["a"], [1], {"1": 1}])
    return st.dictionaries(st.sampled_from(list(model.model_fields)), usual | values, max_size=3)


SHORT = {"max_tokens": 2}
bodies = st.one_of(
    st.builds(lambda x, p: ("/", body(x, **p)), st.just("a") | values, fields(Parameters)),
    fields(CompletionBody).map(lambda f: ("/v1/completions", {"prompt": "a"} | f | SHORT)),
    fields(ChatBody).map(lambda f: ("/invocations", {"messages": user("a")} | f | SHORT)),
)


def test_bodies(wide):
    answered = dict.fromkeys(["/", "/v1/completions", "/invocations"], 0)

    @settings(with_one_server, max_examples=300)
    @given(bodies)
    def check(request):
        path, payload = request
        response = wide.client.post(path, content=json.dumps(payload))
        assert response.status_code in (200, 400, 404, 422), response.text
        answered[path] += response.status_code == 200

    check()
    assert min(answered.values()) > 0, answered
