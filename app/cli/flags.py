"""The settings as command-line flags."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..launcher import FOREIGN_NAMES, IGNORED_SWITCHES
from ..settings import Settings, grouped_settings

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


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    names = (*Settings.model_fields, *FOREIGN_NAMES)
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def with_switches_closed(words: Sequence[str]) -> list[str]:
    """Keep a switch, whose value is optional, from taking a file's name that follows it."""
    switches = [name for name, field in Settings.model_fields.items() if field.annotation is bool]
    switches += ["hf_trust_remote_code", "hf_model_trust_remote_code", *IGNORED_SWITCHES]
    flags = {f"--{name.replace('_', '-')}" for name in switches}
    return [
        f"{word}=true" if word in flags and following.lower() not in _BOOLEANS else word
        for word, following in zip(words, [*words[1:], ""], strict=True)
    ]
