"""The command line: naming a model, mistakes, and `--help`."""

import re
import shlex

import pytest

from tokenmill import cli, launcher
from tokenmill.errors import StartupError


def settings_of(line):
    return launcher.load_settings(cli.given_settings(cli._parse(line.split())))


@pytest.fixture(autouse=True)
def _logging_left_alone(monkeypatch):
    monkeypatch.setattr(launcher, "configure_logging", lambda *_: None)


@pytest.mark.parametrize(
    "line",
    [
        "serve a/b",
        "compile a/b",
        "chat --system hi a/b --port 1",
        "serve --trust-remote-code a/b",
        "serve --trust-remote-code false --disable-custom-kernels a/b",
        "serve a/b --model-id a/b",
        "--port 1 a/b",
    ],
)
def test_a_named_model_beats_the_variable(line, monkeypatch):
    monkeypatch.setenv("MODEL_ID", "other")
    assert settings_of(line).model_id == "a/b"
    assert settings_of("serve").model_id == "other"


@pytest.mark.parametrize("flag", ["--model-id", "--hf-model-id"])
def test_two_models_are_refused(flag):
    with pytest.raises(StartupError, match="two models are named, a and b"):
        settings_of(f"serve a {flag} b")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --prot 80", "no flag --prot; did you mean --port?"),
        ("--model a/b", "did you mean --model-id?"),
        ("serve --max_total_tokens=9", "did you mean --max-total-tokens?"),
        ("serve --apikey secret", "did you mean --api-key?"),
        ("serve a --apikey=secret", "did you mean --api-key?"),
        ("batch in out --colum x", "did you mean --column?"),
        ("bench url --concurency 2", "did you mean --concurrency?"),
        ("serve --max-model-len 9", "did you mean --max-total-tokens?"),
        ("serve --gpu-memory-utilization 0.5", "did you mean --max-batch-total-tokens?"),
        ("serve --zzz", "no flag --zzz; see --help"),
        ("chat --top-p 0.5", """use --parameters '{"top_p": ...}'"""),
        ("serve a b", "unrecognized arguments: b"),
        ("sevre", "did you mean serve?"),
        ("a/b", "`tokenmill serve a/b` or `tokenmill chat a/b`"),
        ("--threads 2 chat", "the command goes first"),
    ],
)
def test_a_mistake_gets_advice(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.run(line.split())
    assert message in (said := capsys.readouterr().err)
    assert "secret" not in said
    assert len(said.splitlines()) == 2


@pytest.mark.parametrize("command", ["", *cli.EXAMPLES])
def test_help_opens_with_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.run([*command.split(), "--help"])
    _, opening, *_ = capsys.readouterr().out.split("\n\n")
    examples = re.findall(r"tokenmill (.*)", opening)
    assert examples
    for words in map(shlex.split, examples):
        assert cli._parse(words).command.prog == f"tokenmill {command or words[0]}"
