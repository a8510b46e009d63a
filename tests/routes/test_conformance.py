"""A finished value is held to the parts of its schema that no grammar can enforce."""

import json

import pytest

from tests.serving import body, user

TWINS = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}


def within(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def asked(schema, **options):
    return body(user("a"), grammar={"type": "json", "value": schema}, max_new_tokens=60, **options)


@pytest.mark.parametrize(
    ("schema", "part"),
    [
        (TWINS, "`uniqueItems` at /a"),
        ({"type": "string", "enum": ["red"], "pattern": "^(?!r)"}, "`pattern` at /a"),
        ({"enum": [1], "not": {"const": 1}}, "`not` at /a"),
        ({"type": "string", "enum": ["red"], "format": "json-pointer"}, "`format` at /a"),
        (TWINS | {"items": [{"const": 1}] * 2}, "`uniqueItems` at /a"),
    ],
)
def test_a_breach_is_an_error_that_names_the_part(small, schema, part):
    reply = small.post("/generate", json=asked(within(schema)))
    assert (reply.status_code, part in reply.json()["error"]) == (424, True)
    *_, last = small.ok("/generate_stream", asked(json.dumps(within(schema))))
    assert part in last["error"]


def test_openais_routes_name_their_own_fields(real):
    chat = {"messages": user("a"), "max_tokens": 200}
    wanted = {"type": "json_schema", "json_schema": {"name": "twins", "schema": within(TWINS)}}
    reply = real.post("/v1/chat/completions", json=chat | {"response_format": wanted})
    assert "the output breaks a part of `response_format`" in reply.json()["error"]["message"]
    tools = [{"type": "function", "function": {"name": "f", "parameters": within(TWINS)}}]
    reply = real.post("/v1/chat/completions", json=chat | {"tools": tools, "tool_choice": "f"})
    assert "the call of `f` breaks a part of `tools`" in reply.json()["error"]["message"]


def test_a_value_that_fits_or_was_cut_is_returned(small):
    single = within(TWINS | {"minItems": 1, "maxItems": 1})
    assert json.loads(small.ok("/generate", asked(single))["generated_text"]) == {"a": [1]}
    cut = asked(within(TWINS))
    cut["parameters"] |= {"max_new_tokens": 3, "details": True}
    assert small.ok("/generate", cut)["details"]["finish_reason"] == "length"


def test_a_schema_that_is_costly_to_validate_harms_nobody(small):
    def twice(level):
        return {"anyOf": [{"$ref": f"#/$defs/{level + 1}"}, {"$ref": f"#/$defs/{level + 1}"}]}

    levels = {str(level): twice(level) for level in range(60)} | {"60": {"const": 2}}
    schema = {"enum": [1], "not": {"$ref": "#/$defs/0"}, "$defs": levels}
    reply = small.post("/generate", json=asked(schema))
    assert reply.json().get("generated_text") == "1" or "costs too much" in reply.json()["error"]
