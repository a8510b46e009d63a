"""Chat templates with the habits of real families, and what each family's model would write."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

from tests import tiny

_TURNS = "{% for m in messages %}"
_LISTED = "{% if tools %}<|turn|>system\n{{ tools | tojson }}</s>{% endif %}"
_OPEN = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_HEADER = "<|turn|>{{ m.role }}\n"

# Calls follow the text, results come from the user, and reasoning can be begun or turned off.
HERMES = (
    f"{_LISTED}{_TURNS}"
    "{% if m.role == 'tool' %}<|turn|>user\n<tool_response>{{ m.content }}</tool_response>"
    f"{{% else %}}{_HEADER}"
    "{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' if m.reasoning_content }}"
    "{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}{% endif %}</s>{% endfor %}"
    f"{_OPEN}"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}{{ '<think>\n' if begin_thinking }}"
)
# It describes that format, and then leaves earlier calls out.
FORGETFUL = (
    "{% if tools %}{{ tools | tojson }} Call as <tool_call>\n"
    '{"name": NAME, "arguments": OBJECT}\n</tool_call>{% endif %}'
    f"{_TURNS}{_HEADER}{{{{ m.content }}}}</s>{{% endfor %}}{_OPEN}"
)
# A call is bare JSON with `parameters`, and there is one at a time.
LLAMA = (
    f"{_LISTED}{_TURNS}{_HEADER}"
    "{% if 'tool_calls' in m %}"
    "{{ raise_exception('one call at a time') if m.tool_calls | length != 1 }}"
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", '
    '"parameters": {{ f.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}</s>{% endfor %}'
    f"{_OPEN}"
)
# Calls are a list with ids of nine characters. The system message is lost after a tool's result.
MISTRAL = (
    "<s>{{ '[AVAILABLE_TOOLS] ' + tools | tojson if tools }}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}{{ raise_exception('bad id') if m.tool_call_id | length != 9 }}"
    "[TOOL_RESULTS] {{ m.tool_call_id }} {{ m.content }}"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{{ raise_exception('bad id') if c.id | length != 9 }}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ", " if not loop.last }}'
    "{% endfor %}]</s>{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)
NEWER_MISTRAL = (
    f"{_LISTED}{_TURNS}{_HEADER}{{{{ m.content }}}}"
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    f"{{{{ c.function.arguments | tojson }}}}{{% endfor %}}</s>{{% endfor %}}{_OPEN}"
)
ADDRESSED = NEWER_MISTRAL.replace("[TOOL_CALLS]", " to=")  # no tag starts a call
XML = (
    f"{_LISTED}{_TURNS}{_HEADER}{{{{ m.content }}}}"
    "{% for c in m.tool_calls %}{{ '\n' if not loop.first }}"
    "<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    f"</function>\n</tool_call>{{% endfor %}}</s>{{% endfor %}}{_OPEN}"
)
PYTHONIC = (
    f"{_LISTED}{_TURNS}{_HEADER}{{{{ m.content }}}}"
    "{% for c in m.tool_calls %}{{ '<calls>[' if loop.first else ', ' }}{{ c.function.name }}("
    "{% for key, value in c.function.arguments.items() %}{{ ', ' if not loop.first }}"
    "{{ key }}={{ value | tojson }}{% endfor %}){{ ']</calls>' if loop.last }}"
    f"{{% endfor %}}</s>{{% endfor %}}{_OPEN}"
)
PLAIN = f"{_TURNS}{_HEADER}{{{{ m.content }}}}</s>{{% endfor %}}{_OPEN}"
DECLARED = {
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "thinking": {"open": "<|channel|>thought\n", "close_pattern": r"<\|done\|>\s*"},
        "content": {"open": "<|channel|>final\n", "close": "<|done|>"},
        "tool_calls": {
            "open": "<act>",
            "close": "</act>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


def _json(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def _tagged(calls, opening="<tool_call>\n", closing="\n</tool_call>"):
    return "\n".join(opening + _json(*call) + closing for call in calls)


def _mistral(calls):
    listed = ", ".join(_json(*call)[:-1] + ', "id": "aB3dE6gH9"}' for call in calls)
    return f"[TOOL_CALLS] [{listed}]"


def _newer_mistral(calls):
    return "".join(f"[TOOL_CALLS]{n}[ARGS]{json.dumps(a, ensure_ascii=False)}" for n, a in calls)


def _xml(calls):
    def parameter(key, value):
        text = value if isinstance(value, str) else json.dumps(value)
        return f"<parameter={key}>\n{text}\n</parameter>\n"

    return "\n".join(
        f"<tool_call>\n<function={name}>\n"
        + "".join(parameter(*each) for each in arguments.items())
        + "</function>\n</tool_call>"
        for name, arguments in calls
    )


def _pythonic(calls):
    def call(name, arguments):
        pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())
        return f"{name}({', '.join(pairs)})"

    return f"<calls>[{', '.join(call(*each) for each in calls)}]</calls>"


@dataclass
class Family:
    template: str
    write: Any  # calls, as its model would
    special: list = field(default_factory=list)
    tags: list = field(default_factory=list)  # added tokens that are not special
    response_template: Any = None
    answer_opening: str = ""


_HERMES_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FAMILIES = {
    "hermes": Family(HERMES, _tagged, tags=[*_HERMES_TAGS, "<tool_response>", "</tool_response>"]),
    "hermes-spelled": Family(HERMES, _tagged),
    "hermes-special": Family(HERMES, _tagged, special=_HERMES_TAGS),
    "forgetful": Family(FORGETFUL, _tagged, tags=_HERMES_TAGS[2:]),
    "llama": Family(LLAMA, lambda calls: _json(*calls[0], "parameters"), ["<|python_tag|>"]),
    "mistral": Family(MISTRAL, _mistral, ["[TOOL_CALLS]", "[TOOL_RESULTS]", "[INST]", "[/INST]"]),
    "newer-mistral": Family(NEWER_MISTRAL, _newer_mistral, ["[TOOL_CALLS]", "[ARGS]"]),
    "addressed": Family(
        ADDRESSED, lambda calls: _newer_mistral(calls).replace("[TOOL_CALLS]", " to="), ["[ARGS]"]
    ),
    "xml": Family(XML, _xml, tags=_HERMES_TAGS[2:]),
    "pythonic": Family(PYTHONIC, _pythonic, ["<calls>", "</calls>"]),
    "declared": Family(
        PLAIN,
        lambda calls: _tagged(calls, "<act>", "</act>"),
        ["<|channel|>", "<|done|>"],
        response_template=DECLARED,
        answer_opening="<|channel|>final\n",
    ),
    "plain": Family(PLAIN, _tagged),
}


def tokenizer_of(family):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["<|turn|>", *family.special], special_tokens=True)
    tokenizer.add_tokens(family.tags)
    tokenizer.chat_template = family.template
    return tokenizer


def save(name, folder, families=FAMILIES):
    family = families[name]
    tiny.save_around(tokenizer_of(family), folder)
    if family.response_template:
        tiny.edit_json(folder / "tokenizer_config.json", response_template=family.response_template)
    return folder


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": "It helps.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "weather",
        ["city"],
        city={"type": "string"},
        days={"type": "integer", "minimum": 1, "maximum": 9},
        unit={"type": "string", "enum": ["C", "F"]},
    ),
    tool("weather_map", ["at"], at={"type": "array", "items": {"type": "number"}, "maxItems": 2}),
    {"type": "function", "function": {"name": "clock.now"}},
]


def calls_of(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
