"""Chat templates that differ in how they write a call's arguments, as real families' do."""

from dataclasses import replace

from tests.tools.models import FAMILIES, HERMES, LLAMA, PYTHONIC, XML, Family


def _changed(template, *changes):
    for old, new in changes:
        assert old in template
        template = template.replace(old, new)
    return template


def _keys_and_values(opening, member, closing, order="items"):
    start, end = XML.index("<tool_call>"), XML.index("{% endfor %}</s>")
    members = f"{{% for key, value in c.function.arguments | {order} %}}{member}{{% endfor %}}"
    return (
        XML[:start]
        + opening.replace("NAME", "{{ c.function.name }}")
        + members
        + closing
        + XML[end:]
    )


_BARE = "{{ value if value is string else value | tojson }}"
# Keys have no quotes and are sorted, and a tag stands for the quotes of a string, at any depth.
_TAGGED = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, each in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ show(each) }}"
    "{% endfor %}{{ '}' }}{% elif v is sequence %}[{% for each in v %}{{ ',' if not loop.first }}"
    "{{ show(each) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
) + _keys_and_values(
    "<|call>NAME{{ '{' }}",
    "{{ ',' if not loop.first }}{{ key }}:{{ show(value) }}",
    "{{ '}' }}<call|>",
    "dictsort",
)
_PAIRS = _keys_and_values("<act>NAME", f"<key>{{{{ key }}}}</key><is>{_BARE}</is>", "</act>")
_TYPED = _keys_and_values(
    '<act><use name="NAME">',
    f'<arg name="{{{{ key }}}}" text="{{{{ (value is string) | tojson }}}}">{_BARE}</arg>',
    "</use></act>",
)
_IN_CDATA = (
    "{{ '<![CDATA[' + value + ']]>' if value is string and '<' in value else value | string }}"
)
_CONTAINERS = "{{ value | tojson if value is iterable and value is not string else value }}"
_IN_QUOTES = """{{ "'" + value + "'" if value is string else value }}"""
_ARGUMENTS = "arguments | tojson"

HABITS = {
    name: each for name, each in FAMILIES.items() if name not in ("forgetful", "plain", "declared")
} | {
    "ascii": Family(_changed(HERMES, (_ARGUMENTS, f"{_ARGUMENTS}(ensure_ascii=True)")), None),
    "compact": Family(_changed(HERMES, (_ARGUMENTS, f"{_ARGUMENTS}(separators=(',', ':'))")), None),
    "indented": Family(_changed(LLAMA, (_ARGUMENTS, f"{_ARGUMENTS}(indent=2)")), None),
    "new-line": Family(_changed(XML, ("{% endfor %}</s>", "{% endfor %}{{ '\n' }}</s>")), None),
    "python-words": replace(FAMILIES["xml"], template=_changed(XML, (_BARE, _CONTAINERS))),
    "python-values": Family(_changed(XML, (_BARE, "{{ value }}")), None),
    "python-quotes": Family(_changed(PYTHONIC, ("{{ value | tojson }}", _IN_QUOTES)), None),
    "tagged-strings": Family(_TAGGED, None, ["<|call>", "<call|>", "<|q|>"]),
    "pairs": Family(_PAIRS, None, tags=["<act>", "</act>", "<key>", "</key>", "<is>", "</is>"]),
    "pairs-special": Family(_PAIRS, None, ["<act>", "</act>", "<key>", "</key>", "<is>", "</is>"]),
    "typed": Family(_TYPED, None),
    "cdata": Family(_changed(_PAIRS, (_BARE, _IN_CDATA)), None),
}
