"""A turn ends where the chat template ends one, though no config names the marker."""

import copy

import pytest

from tests import tiny
from tests.serving import user
from tests.tools.conftest import Actor
from tests.tools.models import FAMILIES, TOOLS, calls_of
from tokenmill.chat.markers import TurnEnd, turn_end


def tokenizer_with(turn, ending=""):
    pretrained = copy.deepcopy(tiny.tokenizer())
    pretrained.add_tokens(["<|end|>", "<|start|>", "<|return|>"], special_tokens=True)
    pretrained.add_tokens(["<|over|>", "</answer>", "\n\n"])
    pretrained.chat_template = (
        "{% for m in messages %}{% set reply = m.role == 'assistant' %}"
        f"{turn.replace('@', '{{ m.content }}')}{{% endfor %}}{ending}"
    )
    return pretrained


@pytest.mark.parametrize(
    ("turn", "ending", "marker"),
    [
        ("@<|end|>\n", "", "<|end|>"),
        ("@\n\n<|over|>", "", "<|over|>"),
        ("@<|end|>\n", "</s>", "<|end|>"),
        ("<|start|>@<|end|>", "<|start|>", "<|end|>"),
        ("@{{ '<|end|>' if not loop.last }}", "", "<|end|>"),
        ("<|start|>{{ m.role }} @", "", "<|start|>"),
        ("@{{ '</answer>' if reply }}<|end|>", "", "<|end|>"),
        ("@{{ '<|return|>' if reply and loop.last else '<|end|>' }}", "", "<|return|>"),
        ("@{{ '</answer></s>' if reply }}", "", None),
        ("{{ m.thinking + '<|end|>' if m.thinking }}@<|end|>", "", None),
        ("@</s><|start|>", "", None),
        ("{{ m.role }}: @\n\n", "", None),
        ("{{ raise_exception('no') }}", "", None),
    ],
)
def test_the_marker_is_found(turn, ending, marker):
    pretrained = tokenizer_with(turn, ending)
    assert turn_end(pretrained, [tiny.EOS]) == TurnEnd(pretrained.get_vocab().get(marker))


@pytest.mark.parametrize("marker", ["<|end|>", "<|over|>", "<|spelled|>"])
def test_it_ends_a_reply_and_is_no_part_of_it(lasting_server, tmp_path, marker):
    folder = tiny.save_around(tokenizer_with(f"{{{{ m.role }}}}: @{marker}\n"), tmp_path)
    client = lasting_server(folder, backend="tests.tools.scripted:Scripted")
    model = Actor(client, FAMILIES["plain"])
    model.will_say(f"tea{marker}\nuser: more")
    for tools in (None, TOOLS):
        reply = model.chat(tools=tools)
        assert (reply["message"]["content"], reply["finish_reason"]) == ("tea", "stop")
    assert client.text(user("a"), max_new_tokens=40) == "tea"
    assert "more" in client.text(user("a"), max_new_tokens=40, ignore_eos=True)
    model.will_say(model.family.write([("clock.now", {})]) + marker)
    reply = model.chat()
    assert (calls_of(reply), reply["finish_reason"]) == ([("clock.now", {})], "tool_calls")
