"""Chat templates of families whose replies are not reasoning, then text, then calls, in tags."""

import json
from dataclasses import replace

from tests.tools.models import FAMILIES, PLAIN, Family

NEXT = "<|end|><|start|>assistant"
THINK, REMARK, ANSWER = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
# As gpt-oss: a reply is messages in channels. It shows one call of a turn and only a first system
# message, takes no text beside reasoning and a call, and adds parts of a tool to strings.
CHANNELS = (
    "<|start|>system<|message|>effort {{ reasoning_effort or 'medium' }}"
    "{{ ' ' + messages[0].content if messages[0].role == 'system' }}"
    "{% for t in tools or () %} {{ t.function.name + ': ' + t.function.description }}"
    "{% for p in (t.function.parameters or {}).get('properties', {}).values() %}"
    "{{ ' usually ' + p.default if p.enum and p.default is defined }}{% endfor %}{% endfor %}"
    "<|end|>{% for m in messages if m.role != 'system' %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %}{{ raise_exception('not both') if m.content and m.thinking }}"
    f"{{{{ '{THINK}' + (m.thinking or m.content) + '{NEXT}' if m.thinking or m.content }}}}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}{% set ends = loop.last and not add_generation_prompt %}"
    f"{{{{ '{THINK}' + m.thinking + '{NEXT}' if ends and m.thinking }}}}"
    f"{ANSWER}{{{{ m.content }}}}{{{{ '<|return|>' if ends else '<|end|>' }}}}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
_CHANNEL_TAGS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")]

# As Gemma 4: reasoning has a named channel and is off unless asked for. Results stay within the
# model's turn, find their names by id, and come before its text, which ends that turn.
ONE_TURN = (
    "{{ tools | tojson if tools }}{% set state = namespace(open=false) %}"
    "{% for m in messages if m.role != 'tool' %}"
    "{{ '<|turn|>' + m.role + '\n' if not state.open }}{% set state.open = false %}"
    "{{ '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' "
    "if m.reasoning_content and m.tool_calls }}"
    "{% for c in m.tool_calls %}<|call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "<call|>{% endfor %}"
    "{% for r in messages if r.role == 'tool' and m.tool_calls %}{% set state.open = true %}"
    "<|result>{{ (m.tool_calls | selectattr('id', 'eq', r.tool_call_id) | first).function.name }}="
    "{{ r.content }}<result|>{% endfor %}{{ m.content }}"
    "{% if m.tool_calls and not state.open %}<|result>"
    "{% elif m.content or not state.open %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and not state.open %}<|turn|>assistant\n"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)
_ONE_TURN_TAGS = ["<|channel>", "<channel|>", "<|call>", "<call|>", "<|result>", "<result|>"]

# As LFM2: it lists the tools, and only the vocabulary tells how they are called.
LISTING = "{{ tools | tojson if tools }}" + PLAIN
_CALL_TAGS = ["<|tool_call_start|>", "<|tool_call_end|>"]


def _addressed(calls):
    ((name, arguments),) = calls
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
    return f"{header}{json.dumps(arguments)}<|call|>"


def _in_one_turn(calls):
    return "".join(f"<|call>{name}{json.dumps(each)}<call|>" for name, each in calls) + "<|result>"


def _pythonic(calls):
    written = FAMILIES["pythonic"].write(calls)
    return written.replace("<calls>", _CALL_TAGS[0]).replace("</calls>", _CALL_TAGS[1])


_channels = Family(CHANNELS, _addressed, [*_CHANNEL_TAGS, "<|call|>", "<|return|>"])
QUIRKS = {
    "channels": _channels,
    # A GGUF file may type them as ordinary added tokens.
    "channels-unmarked": replace(_channels, special=[], tags=_channels.special),
    "one-turn": Family(ONE_TURN, _in_one_turn, _ONE_TURN_TAGS),
    "one-turn-unmarked": Family(ONE_TURN, _in_one_turn, tags=_ONE_TURN_TAGS),
    "listing": Family(LISTING, _pythonic, tags=[*_CALL_TAGS, "<think>", "</think>"]),
}
