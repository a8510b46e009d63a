"""The `tokenmill` command."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from app import __version__
from app.errors import StartupError, TokenmillError
from app.service.parameters import describe
from app.settings import Settings
from app.telemetry.logs import configure_logging

logger = logging.getLogger(__name__)


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "settings", "Each is also a variable: --model-id is MODEL_ID."
    )
    for name, field in Settings.model_fields.items():
        default = f" Default: {field.default}." if field.default else ""
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
        group.add_argument(
            f"--{name.replace('_', '-')}",
            metavar="X",
            help=f"{field.description}{default}",
            **switch,
        )


def read_settings(arguments: argparse.Namespace) -> Settings:
    flags = {name: getattr(arguments, name) for name in Settings.model_fields}
    try:
        settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problems = [
            {**problem, "loc": [str(problem["loc"][0]).upper()]} for problem in error.errors()
        ]
        raise StartupError(describe(problems, secret="API_KEY")) from error
    configure_logging(settings.log_level, settings.json_output)
    return settings


def _serve(arguments: argparse.Namespace) -> int:
    from app.server import Server

    Server(read_settings(arguments)).run_until_stopped()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tokenmill", description="Self-hosted text generation.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True)
    serve = commands.add_parser("serve", help="serve a model (the default)", allow_abbrev=False)
    serve.set_defaults(run=_serve)
    add_settings(serve)
    return parser


def run(words: Sequence[str]) -> int:
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words = ["serve", *words]
    arguments = _parser().parse_args(words)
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
    status = run(sys.argv[1:])
    logging.shutdown()
    sys.stdout.flush()
    # The engine's thread may be inside native code, where the interpreter's clean-up would abort.
    os._exit(status)
