"""`tokenmill chat`, on a pipe and on a terminal."""

import io
import json
import os
import pty
import re
import select
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from tests import tiny
from tests.pictures.models import picture, saved, turn
from tests.tools import models
from tests.tools.scripted import Scripted
from tokenmill import LLM, cli, launcher
from tokenmill.cli import chat

CONTEXT = 200
GREEDY = {"temperature": 0, "grammar": {"type": "regex", "value": "[a-z]{5}"}}


class Parrot(Scripted):
    """Says what the variable SAYS holds, and keeps its prompts."""

    prompts = []  # noqa: RUF012

    def __init__(self, checkpoint, settings):
        super().__init__(checkpoint, settings)
        self.tokenizer = checkpoint.load_tokenizer()
        says = self.tokenizer.encode(f"<s>{os.environ['SAYS']}", add_special_tokens=False)
        self.script = [*says[1:], tiny.EOS]
        self.stalls_at = len(self.script)  # which only a reply with `ignore_eos` reaches
        context = settings.max_total_tokens or 8192
        self.limits = replace(self.limits, context=context, input_tokens=context - 1)

    def admit(self, request, rows):
        self.prompts.append(self.tokenizer.decode(request.prompt))
        return super().admit(request, rows)


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    folder = models.save("hermes", tmp_path_factory.mktemp("parrot"))
    return [str(folder), "--backend", f"{__name__}:Parrot"]


@pytest.fixture
def piped(monkeypatch, capsys):
    for module in (cli, launcher):
        monkeypatch.setattr(module, "configure_logging", lambda *_, **__: None)

    def run(lines, *words, says=""):
        monkeypatch.setenv("SAYS", says)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
        capsys.readouterr()
        status = cli.run(["chat", *map(str, words), "--threads", "1"])
        return status, *capsys.readouterr()

    return run


def test_piped_lines_are_the_turns_of_one_conversation(piped, checkpoint):
    folder, messages = checkpoint("mistral"), []
    lines = b"red tea\n\n/clear\r\nthe rain"
    status, out, err = piped(lines, folder, "--parameters", json.dumps(GREEDY))
    with LLM(folder, threads=1) as llm:
        for line in ("red tea", "/clear", "the rain"):
            messages.append({"role": "user", "content": line})
            reply = llm.generate(messages, **GREEDY, decoder_input_details=True)
            messages.append({"role": "assistant", "content": reply.generated_text})
    assert (status, out.splitlines()) == (0, [each["content"] for each in messages[1::2]])
    assert re.findall(r"tokens: (\d+) in", err)[2] == str(len(reply.details.prefill))
    assert err.count("tokens/s") == 3


def test_stdout_has_the_whole_answer_alone_and_no_control_characters(piped, parrot):
    says = "<think>hm\x1b[2J</think>a\x1b]0;x\x07\x9b\r\n\tb" + " tea" * 300
    status, out, err = piped(b"one \xff\ntwo\n", *parrot, "--system", "be brief", says=says)
    assert (status, out) == (0, ("a\\x1b]0;x\\x07\\x9b\n\tb" + " tea" * 300 + "\n") * 2)
    assert err.startswith("Thinking: hm\\x1b[2J\n")
    assert re.search("be brief.*one \ufffd.* tea.*two", Parrot.prompts[-1], re.S)


def test_old_turns_make_room_and_a_message_that_is_too_long_loses_none(piped, parrot):
    lines = [f"turn {n}." for n in range(8)]
    lines.insert(-1, "tea " * CONTEXT)
    options = "--max-total-tokens", CONTEXT, "--system", "brief"
    status, out, err = piped("\n".join(lines).encode(), *parrot, *options, says="red")
    assert (status, out) == (1, "red\n" * 8)
    assert "the oldest turns are forgotten" in err
    assert "Line 8 got no reply" in err
    assert re.search("brief.*turn 6.*turn 7", Parrot.prompts[-1], re.S)
    assert "turn 0" not in Parrot.prompts[-1]


def test_without_a_template_each_line_stands_alone(piped, translator, caplog):
    options = translator("t5"), "--quantize", "none", "--parameters", '{"max_new_tokens": 2}'
    status, _, err = piped(b"red tea\nred tea\n", *options)
    first, second = re.findall(r"tokens: (\d+) in", err)
    assert (status, first, "no chat template" in err) == (0, second, True)
    assert piped(b"red tea\n", *options, "--system", "brief")[:2] == (1, "")
    assert "no system prompt" in caplog.text


@pytest.mark.parametrize("given", ["{", "[]", '{"temperature": -1}', r'{"prefix": "\ud800"}'])
def test_bad_parameters_are_refused_before_the_model_is_looked_for(piped, given, caplog):
    assert piped(b"hi\n", "./absent.gguf", "--parameters", given)[:2] == (1, "")
    assert "--parameters" in caplog.text


@pytest.fixture
def typed(piped, monkeypatch):
    """Chats as on a terminal. Each line is taken only when the one before it is answered."""

    def run(lines, *words, parameters=GREEDY):
        def read():
            return next(lines, "/bye")

        monkeypatch.setattr("builtins.input", read)
        monkeypatch.setattr(chat, "_answer_lines", chat._converse)
        return piped(b"", *words, "--parameters", json.dumps(parameters))

    return run


def test_a_picture_is_read_once_and_stays_and_a_bad_one_spoils_nothing(
    typed, with_eyes, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (first := tmp_path / "it's a.png").write_bytes(saved(picture(1)))
    (second := tmp_path / "b c.png").write_bytes(saved(picture(2)))
    (tmp_path / "cut.png").write_bytes(saved(picture(3))[:200])

    def lines():
        yield from ("/help", "/picture ~/cut.png", "/picture ~/absent.png")
        yield from (f"/picture '{second}' ", "tea " * 9000)
        yield from (r"/picture ~/b\ c.png", "/picture", "/picture ~/it's a.png")
        first.unlink()
        yield from ("red tea", "the rain", "/retry")
        yield from (f'/picture "{second}" "{second}"', "red tea")

    folder = with_eyes("idefics3")
    status, out, err = typed(lines(), folder, "--max-pictures", 2, "--max-picture-tokens", 8)
    with LLM(folder, threads=1, max_picture_tokens=8) as llm:
        messages = [turn(picture(1), "red tea")]
        one = llm.generate(messages, **GREEDY)
        messages += [turn(one.generated_text, role="assistant"), turn("the rain")]
        two = llm.generate(messages, **GREEDY)
        messages += [turn(two.generated_text, role="assistant")]
        messages += [turn(picture(2), picture(2), "red tea")]
        three = llm.generate(messages[2:], **GREEDY)  # the first picture is one too many
    replies = [one, two, two, three]
    assert (status, out.splitlines()) == (0, [each.generated_text for each in replies])
    said = "/picture PATH.*cut.png.*damaged.*absent.png.*no longer attached.*turns are forgotten"
    assert re.search(said, err, re.S)


def test_set_lists_parameters_that_are_objects(typed, checkpoint):
    given = {"grammar": {"type": "regex", "value": "thé"}}
    status, _, err = typed(iter(["/set"]), checkpoint("mistral"), parameters=given)
    assert (status, json.dumps(given) in err) == (0, True)


def test_a_model_without_eyes_says_so_and_chats_on(typed, checkpoint, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(picture()))
    status, out, err = typed(iter([f"/picture {path}", "red tea"]), checkpoint("mistral"))
    assert (status, len(out.split()), err.count("Error: ")) == (0, 1, 1)
    assert re.search("Error: .*pictures", err)


def command(parrot):
    return [sys.executable, "-m", "tokenmill", "chat", *parrot, "--log-level", "warning"]


@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly(parrot):
    reader, writer = os.pipe()
    os.close(reader)
    options = {"input": b"hi\n", "stderr": subprocess.PIPE, "env": os.environ | {"SAYS": "red"}}
    result = subprocess.run(command(parrot), stdout=writer, timeout=100, **options)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.slow
def test_on_a_terminal(parrot):
    def type_in(keys, until=">>> "):
        os.write(terminal, keys.encode())
        shown, deadline = "", time.monotonic() + 100
        while until not in shown:
            assert select.select([terminal], [], [], deadline - time.monotonic())[0], shown
            shown += os.read(terminal, 4096).decode(errors="replace")
        return shown

    def prompt_tokens(keys):
        return int(re.search(r"tokens: (\d+) in", type_in(keys))[1])

    terminal, inner = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", *command(parrot)],  # so that Ctrl-C becomes a signal
        **dict.fromkeys(("stdin", "stdout", "stderr"), inner),
        env=os.environ | {"SAYS": "red", "TERM": "xterm"},
    )
    os.close(inner)
    try:
        type_in("")
        alone = prompt_tokens("tea\n")
        second = prompt_tokens("\x1b[A\n")  # the arrow recalls the line
        assert second > alone
        assert prompt_tokens("/retry\n") == second
        type_in("/undo\n")
        assert prompt_tokens("tea\n") == second
        type_in("/clear\n")
        type_in('"""tea\n', until="... ")
        two_lines = prompt_tokens('rain"""\n')
        assert two_lines > alone
        type_in("/clear\n")
        assert prompt_tokens("\x1b[200~tea\nrain\x1b[201~\n") == two_lines  # pasted
        assert "did you mean /clear?" in type_in("/claer\n")
        assert "greater than or equal to 0" in type_in("/set temperature -1\n")
        type_in("/set ignore_eos true\n")
        type_in("tea\n", until="red")
        assert "tokens/s" not in type_in("\x03")
        type_in("/set ignore_eos null\n")
        assert prompt_tokens("/retry\n") > two_lines
        os.write(terminal, b"\x04")
        assert process.wait(100) == 0
    finally:
        process.kill()
        os.close(terminal)
