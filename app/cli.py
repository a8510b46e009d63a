"""The `tokenmill` command."""

import argparse
import asyncio
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from . import __version__
from .errors import TokenmillError
from .forks import children, end_children
from .launcher import FOREIGN_NAMES, IGNORED_SWITCHES, load_settings
from .settings import Settings, grouped_settings
from .telemetry.logs import configure_logging

logger = logging.getLogger(__name__)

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


def _add_settings(parser: argparse.ArgumentParser) -> None:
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


def _flags(arguments: argparse.Namespace) -> dict[str, Any]:
    names = (*Settings.model_fields, *FOREIGN_NAMES)
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"should be a whole number above 0, got {text!r}")
    return int(text)


def _serve(arguments: argparse.Namespace) -> int:
    from .server import Server

    Server(load_settings(_flags(arguments))).run_until_stopped()
    return 0


def _batch(arguments: argparse.Namespace) -> int:
    from .batch.job import BatchJob
    from .batch.run import run_batch

    job = BatchJob(**{each.name: getattr(arguments, each.name) for each in fields(BatchJob)})
    return 1 if asyncio.run(run_batch(load_settings(_flags(arguments)), job)) else 0


def _compile(arguments: argparse.Namespace) -> int:
    from .precompile import precompile

    precompile(load_settings(_flags(arguments)))
    return 0


def _bench(arguments: argparse.Namespace) -> int:
    from .bench.command import bench

    return asyncio.run(bench(arguments))


def _add_batch(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="IN", help="a table, a workbook, JSON, Arrow or plain lines")
    add("target", type=Path, metavar="OUT", help="JSON Lines; an unfinished one is continued")
    add("--parameters", default="{}", metavar="JSON", help="as for /generate")
    add("--ignore-row-parameters", action="store_true", help="a row's `parameters` is only data")
    add("--export", type=Path, metavar="FILE", help="also write .csv, .xlsx or .parquet")
    add("--resume-anyway", action="store_true", help="though the model or parameters have changed")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--column", help="the field with text or conversations; found by itself when obvious")
    add("--template", help="a prompt made of fields, such as 'Translate: {English}'")
    table = parser.add_argument_group("reading", "What a file does not say itself")
    table.add_argument("--encoding", help="such as utf-8, cp1256 or shift_jis")
    table.add_argument("--delimiter", help="one character, or `tab`, or `none` for one column")
    table.add_argument("--sheet", help="of a workbook that has several")
    add = table.add_mutually_exclusive_group().add_argument
    add("--header", type=_positive, metavar="LINE", help="the line or row with the column names")
    add("--no-header", action="store_true", help="the columns are column_1, column_2 and so on")
    _add_settings(parser)
    parser.set_defaults(run=_batch)


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the server, such as http://127.0.0.1:8080")
    for flag, default, meaning in (
        ("--concurrency", 8, "requests at once"),
        ("--requests", 32, "requests in all"),
        ("--seconds", 120, "after which the run ends, finished or not"),
        ("--prompt-words", 100, "in each prompt"),
        ("--max-tokens", 64, "in each reply"),
    ):
        add(flag, type=_positive, default=default, metavar="N", help=f"{meaning} ({default})")
    add("--model", help="default: the first of /v1/models")
    add("--chat", action="store_true", help="use /v1/chat/completions, not /v1/completions")
    add("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="default: OPENAI_API_KEY")
    add("--json", action="store_true", help="print the figures as JSON")
    parser.set_defaults(run=_bench)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tokenmill", description="Self-hosted text generation.")
    parser.add_argument("--version", action="version", version=__version__)
    command = parser.add_subparsers(required=True, title="commands").add_parser
    for name, meaning, action in (
        ("serve", "serve a model (the default)", _serve),
        ("compile", "download and compile now, so that `serve` starts warm", _compile),
    ):
        _add_settings(
            each := command(name, help=meaning, usage="%(prog)s [settings]", allow_abbrev=False)
        )
        each.set_defaults(run=action)
    _add_batch(
        command(
            "batch",
            help="run a dataset, with no server",
            usage="%(prog)s IN OUT [options]",
            allow_abbrev=False,
        )
    )
    _add_bench(command("bench", help="load an OpenAI-compatible server", allow_abbrev=False))
    return parser


def _with_switches_closed(words: Sequence[str]) -> list[str]:
    """Keep a switch, whose value is optional, from taking a file's name that follows it."""
    switches = [name for name, field in Settings.model_fields.items() if field.annotation is bool]
    switches += ["hf_trust_remote_code", "hf_model_trust_remote_code", *IGNORED_SWITCHES]
    flags = {f"--{name.replace('_', '-')}" for name in switches}
    return [
        f"{word}=true" if word in flags and following.lower() not in _BOOLEANS else word
        for word, following in zip(words, [*words[1:], ""], strict=True)
    ]


def run(words: Sequence[str]) -> int:
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words = ["serve", *words]
    arguments = _parser().parse_args(_with_switches_closed(words))
    configure_logging("info", as_json=False)
    try:
        status: int = arguments.run(arguments)
    except TokenmillError as error:
        logger.error("%s", error, exc_info=logger.isEnabledFor(logging.DEBUG))
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def main() -> None:
    inherited = children()  # such as a shell's `tee`
    status = run(sys.argv[1:])
    end_children(inherited)
    logging.shutdown()
    sys.stdout.flush()
    # The engine's thread may be inside native code, where the interpreter's clean-up would abort.
    os._exit(status)
