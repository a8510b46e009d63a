"""The `tokenmill` command."""

import argparse
import asyncio
import atexit
import gc
import logging
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import StartupError, TokenmillError
from ..launcher import load_settings
from ..machine import collector_paused
from ..settings import DEFAULT_MODEL, Settings
from ..telemetry.logs import configure_logging
from .flags import (
    SUFFIXES,
    add_model,
    add_settings,
    given_settings,
    refuse_extras,
    suggestion,
    with_switches_closed,
)
from .forks import children, end_children, supervised

logger = logging.getLogger(__name__)

# Between collections. At Python's 700, each large step runs several over its own live rows.
YOUNG_OBJECTS = 20_000

EXAMPLES = {
    "serve": (
        "tokenmill serve HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "tokenmill serve ./model.gguf --port 8000",
        "tokenmill serve google-t5/t5-small --threads 4",
    ),
    "chat": (
        "tokenmill chat",
        "tokenmill chat HuggingFaceTB/SmolLM2-1.7B-Instruct --system 'Be brief.'",
        """echo 'Name a river.' | tokenmill chat --parameters '{"temperature": 0}'""",
    ),
    "batch": (
        "tokenmill batch questions.csv answers.jsonl --column question",
        "tokenmill batch in.xlsx out.jsonl --template 'Summarize: {text}' --export out.xlsx",
        "tokenmill batch photos.csv out.jsonl --picture-column file --template 'Describe this.'",
    ),
    "translate": (
        "tokenmill translate report.docx bericht.docx --from en --to de",
        "tokenmill translate film.srt film.fr.srt --to fr --model-id google-t5/t5-small",
        "tokenmill translate app.pot de.po --from en --to de --glossary terms.json",
    ),
    "bench": (
        "tokenmill bench http://127.0.0.1:8080",
        "tokenmill bench http://127.0.0.1:8080 --chat --concurrency 32 --json",
    ),
    "compile": ("tokenmill compile HuggingFaceTB/SmolLM2-1.7B-Instruct",),
}


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"should be a whole number above 0, got {text!r}")
    return int(text)


def _settings(arguments: argparse.Namespace) -> Settings:
    """The settings, whose model is logged at once, since the imports that follow take seconds."""
    settings = load_settings(given_settings(arguments))
    default = DEFAULT_MODEL if settings.backend == "auto" else "the backend's default model"
    logger.info("Starting tokenmill %s with %s", __version__, settings.model_id or default)
    return settings


def _serve(arguments: argparse.Namespace) -> int:
    began, settings = time.monotonic(), _settings(arguments)
    with collector_paused():
        from .serve import Server

        server = Server(settings, began)
    server.run_until_stopped()
    if settings.backend == "handler":  # it may save its state there, and `main` skips them
        atexit._run_exitfuncs()
    return 0


def _chat(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)
    from .chat import run_chat

    return run_chat(settings, arguments.parameters, arguments.system)


def _batch(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)
    from .batch import run_batch
    from .batch.rows import BatchJob

    job = BatchJob(**{each.name: getattr(arguments, each.name) for each in fields(BatchJob)})
    try:
        return 1 if asyncio.run(run_batch(settings, job)) else 0
    except KeyboardInterrupt:
        logger.warning(
            "Interrupted. Finished rows stay in %s; run the same command again to continue",
            job.target,
        )
        raise


def _translate(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)
    from .translate import TranslationJob, run_translation

    given = {each.name: getattr(arguments, each.name) for each in fields(TranslationJob)}
    return 1 if asyncio.run(run_translation(settings, TranslationJob(**given))) else 0


def _compile(arguments: argparse.Namespace) -> int:
    """Download and compile now what a first start otherwise would, and other models' kernels."""
    settings = _settings(arguments)
    if settings.backend == "handler":
        raise StartupError("BACKEND=handler has nothing to compile")
    if settings.backend == "neuron":
        from ..backends.neuron import fill_graph_cache

        logger.info("The graphs are in %s", fill_graph_cache(settings))
    else:
        from ..llm import LLM

        with LLM(settings) as llm:
            runtime = llm.info.runtime
        from ..backends.devices import compile_every_kernel

        compile_every_kernel(settings)
        logger.info("The caches are warm for %s", runtime)
    return 0


def _bench(arguments: argparse.Namespace) -> int:
    from .bench import bench

    return asyncio.run(bench(arguments))


def _add_batch(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="IN", help="a table, a workbook, JSON, Arrow or plain lines")
    add("target", type=Path, metavar="OUT", help="JSON Lines; an unfinished one is continued")
    add("--parameters", default="{}", metavar="JSON", help="as for /generate")
    add("--raw", action="store_true", help="complete text as it is, without the chat template")
    add(
        "--ignore-row-parameters",
        action="store_true",
        help="a row's `parameters`, `system` and `tools` are only data",
    )
    add(
        "--picture-column",
        metavar="COLUMN",
        help="the field with pictures: files, relative to IN's folder, or data: URLs",
    )
    add("--export", type=Path, metavar="FILE", help="also write .csv, .xlsx or .parquet")
    add("--resume-anyway", action="store_true", help="though the model or parameters have changed")
    add("--retry-failed", action="store_true", help="run every row that has an error again")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--column", help="the field with text or conversations; found by itself when obvious")
    add("--template", help="a prompt made of fields, such as 'Translate: {English}'")
    table = parser.add_argument_group("reading", "What a file does not say itself")
    table.add_argument("--encoding", help="such as utf-8, cp1256 or shift_jis")
    table.add_argument("--delimiter", help="one character, or `tab`, or `none` for one column")
    table.add_argument("--quoting", choices=("csv", "none"), help='whether " encloses a cell')
    table.add_argument("--sheet", help="of a workbook that has several")
    table.add_argument("--stored-values", action="store_true", help="7 for a cell that shows 007")
    add = table.add_mutually_exclusive_group().add_argument
    add("--header", type=_positive, metavar="LINE", help="the line or row with the column names")
    add("--no-header", action="store_true", help="the columns are column_1, column_2 and so on")
    add_settings(parser)
    parser.set_defaults(earlier=False)


def _add_translate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="IN", help="text, Markdown, HTML, subtitles, gettext or Word")
    add("target", type=Path, metavar="OUT", help="the translation, in the same format")
    add("--from", dest="src_lang", metavar="CODE", help="such as en, or auto; some models need it")
    add("--to", dest="tgt_lang", metavar="CODE", required=True, help="such as de or pt-BR")
    add("--format", choices=SUFFIXES, help="default: by IN's suffix")
    add("--glossary", type=Path, metavar="FILE", help="terms, in a JSON object or a table")
    add("--parameters", default="{}", metavar="JSON", help="as for /generate")
    add("--encoding", help="of IN, such as cp1252; OUT is always in UTF-8")
    add("--overwrite", action="store_true", help="replace OUT if it exists")
    add("--fuzzy", action="store_true", help="mark gettext's new translations for review")
    add_settings(parser)


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the server, such as http://127.0.0.1:8080")
    for flag, default, meaning in (
        ("--concurrency", 8, "requests at once"),
        ("--seconds", 120, "after which the run ends, finished or not"),
        ("--prompt-words", 100, "in each prompt"),
        ("--max-tokens", 64, "in each reply"),
    ):
        add(flag, type=_positive, default=default, metavar="N", help=f"{meaning} ({default})")
    in_all = "requests in all (four times --concurrency, and at least 32)"
    add("--requests", type=_positive, metavar="N", help=in_all)
    add("--model", help="default: the first of /v1/models")
    add("--chat", action="store_true", help="use /v1/chat/completions, not /v1/completions")
    add("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="default: OPENAI_API_KEY")
    add("--json", action="store_true", help="print the figures as JSON")


def _add_model_command(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_settings(parser)


def _add_chat(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", default="", metavar="TEXT", help="the system prompt")
    parser.add_argument("--parameters", default="{}", metavar="JSON", help="as for /generate")
    _add_model_command(parser)


def _described(meaning: str, examples: Iterable[str]) -> dict[str, Any]:
    lines = "".join(f"\n  {each}" for each in examples)
    return {
        "description": f"examples:{lines}\n\n{meaning[0].upper()}{meaning[1:]}.",
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }


def _parser() -> argparse.ArgumentParser:
    firsts = (examples[0] for examples in EXAMPLES.values())
    about = _described("self-hosted text generation. Each command has its own --help", firsts)
    parser = argparse.ArgumentParser("tokenmill", "%(prog)s COMMAND [options]", **about)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(prog="tokenmill", title="commands", metavar="COMMAND")
    for name, takes, meaning, add_arguments, action in (
        ("serve", "[MODEL]", "serve a model (the default)", _add_model_command, _serve),
        ("chat", "[MODEL]", "chat with a model in the terminal", _add_chat, _chat),
        ("batch", "IN OUT", "run a dataset, with no server", _add_batch, _batch),
        ("translate", "IN OUT --to CODE", "translate a file", _add_translate, _translate),
        ("bench", "URL", "load an OpenAI-compatible server", _add_bench, _bench),
        ("compile", "[MODEL]", "download and compile ahead of time", _add_model_command, _compile),
    ):
        usage, about = f"%(prog)s {takes} [options]", _described(meaning, EXAMPLES[name])
        add_arguments(command := commands.add_parser(name, help=meaning, usage=usage, **about))
        command.set_defaults(run=action, command=command)
    return parser


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser, first = _parser(), words[0] if words else "-"
    if first == "help":
        return _parse([*words[1:2], "--help"])
    implied = first.startswith("-") and first not in ("-h", "--help", "--version")
    if not first.startswith("-") and first not in EXAMPLES:
        model = first if "/" in first or Path(first).exists() else "MODEL"
        advice = f"; to run a model, use `tokenmill serve {model}` or `tokenmill chat {model}`"
        parser.error(f"there is no command {first!r}{suggestion(first, EXAMPLES) or advice}")
    arguments, extras = parser.parse_known_args(
        with_switches_closed(["serve"] * implied + [*words])
    )
    if implied and (late := arguments.named_model) in EXAMPLES:
        parser.error(f"the command goes first, as in `tokenmill {late} [options]`")
    refuse_extras(arguments.command, extras)
    return arguments


def run(words: Sequence[str]) -> int:
    arguments = _parse(words)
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
    gc.set_threshold(YOUNG_OBJECTS)
    inherited = children()  # such as a shell's `tee`
    with supervised():
        status = run(sys.argv[1:])
    end_children(inherited)
    logging.shutdown()
    sys.stdout.flush()
    # The engine's thread may be inside native code, where the interpreter's clean-up would abort.
    os._exit(status)
