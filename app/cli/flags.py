"""The settings and parameters as command-line flags, and what to say of a mistyped one."""

import argparse
import difflib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..errors import InvalidRequestError, StartupError
from ..launcher import FOREIGN_NAMES, IGNORED_SWITCHES
from ..settings import Settings, grouped_settings, other_names
from ..validation import check_json

# What `--format` takes, each with the suffixes that stand for it.
SUFFIXES = {
    "text": (".txt", ".text"),
    "markdown": (".md", ".markdown"),
    "html": (".html", ".htm", ".xhtml"),
    "srt": (".srt",),
    "vtt": (".vtt",),
    "po": (".po", ".pot"),
    "docx": (".docx", ".docm", ".dotx", ".dotm"),
}

_BOOLEANS = ("true", "false", "1", "0", "yes", "no", "on", "off", "t", "f", "y", "n")
_SWITCH: dict[str, Any] = {"nargs": "?", "const": "true"}
_VALUES = {
    bool: "{true,false}",
    int: "N",
    float: "NUMBER",
    Path: "FOLDER",
    tuple: "A,B",
    dict: "JSON",
}
_OWN_VALUES = {"device": "{auto,cpu,cuda,cuda:N}", "lora_adapters": "NAME=SOURCE,..."}
# Those whose spelling would not lead to ours.
_VLLM_FLAGS = {
    "--max-model-len": "--max-total-tokens",
    "--gpu-memory-utilization": "--max-batch-total-tokens",
    "--no-enable-prefix-caching": "--prefix-cache-tokens",
    "--override-generation-config": "--generation-defaults",
    "--max-num-seqs": "--max-batch-size",
    "--max-num-batched-tokens": "--max-batch-prefill-tokens",
}


def _allowed(kind: Any) -> str:
    """What `--help` shows for a value of this type."""
    if get_origin(kind) is Literal:
        return f"{{{','.join(get_args(kind))}}}"
    plain = get_origin(kind) or kind
    return _VALUES.get(plain) or (_allowed(get_args(kind)[0]) if get_args(kind) else "TEXT")


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each setting is also a variable: --model-id is MODEL_ID."
    for heading, settings in grouped_settings().items():
        group = parser.add_argument_group(heading)
        for name, field in settings.items():
            default = f" Default: {field.default}." if field.default else ""
            short = ["-p"] if name == "port" else []
            options = _SWITCH if field.annotation is bool else {}
            flag, text = f"--{name.replace('_', '-')}", f"{field.description}{default}"
            values = _OWN_VALUES.get(name) or _allowed(field.annotation)
            group.add_argument(flag, *short, metavar=values, help=text, **options)
    for name in FOREIGN_NAMES:
        group.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **_SWITCH)
    group.add_argument("--env", "-e", help=argparse.SUPPRESS, action="store_true")  # TGI's


def add_model(parser: argparse.ArgumentParser) -> None:
    meaning = "a hub id, a folder or a GGUF file, as for --model-id"
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help=meaning)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    names = (*Settings.model_fields, *FOREIGN_NAMES)
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if (model := getattr(arguments, "named_model", None)) is None:
        return given
    for name in ("model_id", *other_names("model_id")):
        if (other := given.pop(name, model)) != model:
            raise StartupError(f"two models are named, {model} and {other}; name one")
    return given | {"model_id": model}


def parameters_flag(text: str) -> dict[str, Any]:
    """The parameters that `--parameters` gives, checked as far as they can be without a model."""
    from ..service.defaults import checked_layer

    try:
        return dict(checked_layer(check_json(json.loads(text)), "--parameters"))
    except (ValueError, RecursionError, InvalidRequestError) as error:
        raise StartupError(f"--parameters is not valid JSON: {error}") from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a mistyped word. Empty if no known one is like it."""
    by_stem = {each.lstrip("-/"): each for each in known}
    stem = word.lstrip("-/").lower().replace("_", "-")
    longer = [each for each in by_stem if len(stem) > 2 and each.startswith(stem)]
    close = difflib.get_close_matches(stem, longer, 1, 0) or difflib.get_close_matches(
        stem, by_stem, 1, 0.7
    )
    return f"; did you mean {by_stem[close[0]]}?" if close else ""


def refuse_extras(parser: argparse.ArgumentParser, extras: Sequence[str]) -> None:
    """Exit on words that the command did not take. A flag's value may be a secret."""
    for flag in (word.partition("=")[0] for word in extras if word.startswith("-")):
        shown = (each for each in parser._actions if each.help != argparse.SUPPRESS)
        flags = [name for each in shown for name in each.option_strings]
        if "--parameters" in flags and _is_parameter(name := flag.lstrip("-").replace("-", "_")):
            parser.error(f"""{name} is a parameter; use --parameters '{{"{name}": ...}}'""")
        advice = suggestion(_VLLM_FLAGS.get(flag, flag), flags) or "; see --help"
        parser.error(f"there is no flag {flag}{advice}")
    if extras:
        parser.error(f"unrecognized arguments: {' '.join(extras)}")


def _is_parameter(name: str) -> bool:
    from ..service.parameters import Parameters

    return name in Parameters.model_fields


def with_switches_closed(words: Sequence[str]) -> list[str]:
    """Keep a switch, whose value is optional, from taking a file's name that follows it."""
    switches = [name for name, field in Settings.model_fields.items() if field.annotation is bool]
    switches += ["hf_trust_remote_code", "hf_model_trust_remote_code", *IGNORED_SWITCHES]
    flags = {f"--{name.replace('_', '-')}" for name in switches}
    return [
        f"{word}=true" if word in flags and following.lower() not in _BOOLEANS else word
        for word, following in zip(words, [*words[1:], ""], strict=True)
    ]
