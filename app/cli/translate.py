"""`tokenmill translate`: a file's segments through the engine, and back into its own format."""

import asyncio
import codecs
import csv
import io
import json
import logging
import os
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from types import ModuleType
from typing import Any

from tqdm import tqdm

from .. import formats
from ..errors import ROW_ERRORS, DatasetError
from ..formats.files import MOST_TEXT, Document, Language, html_bytes, html_encoding, spliced
from ..llm import AsyncLLM
from ..llm.rows import in_order, rows_ahead, rows_at_once
from ..service.calls import Call
from ..service.defaults import checked_layer
from ..service.parameters import Parameters
from ..settings import Settings
from ..text.codes import language_name
from ..text.detection import detect
from ..text.segments import Mark, Segment, plain
from ..validation import check_json
from .batch.results import replaced
from .batch.rows import optional_library
from .batch.text_files import encoding_of

logger = logging.getLogger(__name__)

SUFFIXES = {
    "text": (".txt", ".text"),
    "markdown": (".md", ".markdown"),
    "html": (".html", ".htm", ".xhtml"),
    "srt": (".srt",),
    "vtt": (".vtt",),
    "po": (".po", ".pot"),
    "docx": (".docx", ".docm", ".dotx", ".dotm"),
}
DECLARED_WITHIN = 16_384  # bytes, of which a file that names its encoding has done so
_PASSAGES = {"srt": ("subtitles", "srt_passages"), "vtt": ("subtitles", "vtt_passages")}
_FORMATS = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}
_TO_CONVERT = dict.fromkeys((".doc", ".odt", ".rtf", ".pdf", ".pages"), ".docx")
_TO_CONVERT |= {".mo": ".po", ".ass": ".srt", ".ssa": ".srt", ".sub": ".srt"}
_FLAGS = {"src_lang": "--from", "tgt_lang": "--to", "glossary": "--glossary", "format": "--format"}
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


@dataclass(frozen=True, slots=True)
class TranslationJob:
    """The command's arguments."""

    source: Path
    target: Path
    tgt_lang: str
    src_lang: str | None = None
    format: str | None = None
    glossary: Path | None = None
    parameters: str = "{}"
    encoding: str | None = None
    overwrite: bool = False
    fuzzy: bool = False


@dataclass(frozen=True, slots=True)
class Outcome:
    """A segment's translation, or None if it failed, and what there is to say of it."""

    segment: Segment | None
    notes: Sequence[str] = ()


async def run_translation(settings: Settings, job: TranslationJob) -> int:
    """Translate a file, and return how many segments failed and stay as they were."""
    given = _parameters(job)
    _check_target(job)
    document, began = read_document(job), time.monotonic()
    if job.src_lang == "auto":
        given["src_lang"] = _detected(document.segments)
    outcomes = await _outcomes(settings, document.segments, Parameters.model_validate(given))
    for place, outcome in zip(document.places, outcomes, strict=True):
        level = logging.ERROR if outcome.segment is None else logging.WARNING
        for note in outcome.notes:
            logger.log(level, "%s, %s: %s", job.source, place, note)
    failed = sum(outcome.segment is None for outcome in outcomes)
    if failed and failed == sum(map(_has_words, document.segments)):
        raise DatasetError(f"nothing could be translated, so {job.target} is not written")
    content = document.write([outcome.segment for outcome in outcomes])
    for warning in document.warnings:
        logger.warning("%s: %s", job.source, warning)
    _check_target(job)  # it may have appeared meanwhile
    with replaced(job.target.resolve()) as unfinished:
        unfinished.write_bytes(content)
    logger.info("Wrote %s in %.1f s", job.target, time.monotonic() - began)
    if failed:
        logger.error("%d of %d segments failed, and are not translated", failed, len(outcomes))
    return failed


def read_document(job: TranslationJob) -> Document:
    name = _format(job)
    if job.fuzzy and name != "po":
        raise DatasetError("--fuzzy is only for gettext's files")
    if job.encoding and name == "docx":
        raise DatasetError("--encoding is not for Word's files, which state their own")
    read: Callable[[], Document]
    if name == "docx":
        word = _module("word")
        read = partial(word.read, _bytes(job.source, word.MOST_UNPACKED), Language.of(job.tgt_lang))
    else:
        read = _text_reader(name, _bytes(job.source, MOST_TEXT), job)
    try:
        return read()
    except DatasetError as error:
        raise DatasetError(f"{job.source}: {error}") from error


def _text_reader(name: str, data: bytes, job: TranslationJob) -> Callable[[], Document]:
    target, opening = Language.of(job.tgt_lang), data[:DECLARED_WITHIN].decode("latin-1")
    if name == "po":
        gettext, source = _module("gettext"), Language.of(job.src_lang) if job.src_lang else None
        text = _decoded(job.source, data, job.encoding, gettext.declared_encoding(opening))
        return partial(gettext.read, text, source, target, job.fuzzy)
    declared = html_encoding(opening) if name == "html" else None
    text = _decoded(job.source, data, job.encoding, declared)
    encode = partial(html_bytes, language=target) if name == "html" else str.encode
    mark = codecs.BOM_UTF8 if data.startswith(_MARKS) else b""
    module, function = _PASSAGES.get(name, (name, "passages"))
    passages = getattr(_module(module), function)
    return partial(spliced, text, passages, lambda written: mark + encode(written))


def _module(name: str) -> ModuleType:
    """A format's, imported only now, since its library may be missing."""
    return optional_library(f"{formats.__name__}.{name}", "translate")


def _format(job: TranslationJob) -> str:
    if job.format:
        return job.format
    own, asked = job.source.suffix.lower(), job.target.suffix.lower()
    if own in _TO_CONVERT:
        raise DatasetError(f"{own} files are not read; save {job.source} as {_TO_CONVERT[own]}")
    if not (name := _FORMATS.get(own)):
        raise DatasetError(
            f"the suffix of {job.source} names no format; give --format {'|'.join(SUFFIXES)}"
        )
    fitting = (own,) if name == "docx" else SUFFIXES[name]  # Word opens none under another suffix
    if asked in (*_FORMATS, *_TO_CONVERT) and asked not in fitting:
        raise DatasetError(f"a {own} file is not converted to {asked}; end OUT in {fitting[0]}")
    return name


def _bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > most  # a pipe's is 0
            if too_large or len(data := file.read(most + 1)) > most:
                raise DatasetError(f"{path} is larger than {most // 10**6} MB")
            return data
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror}") from error


def _decoded(path: Path, data: bytes, asked: str | None, declared: str | None = None) -> str:
    """An editor that saves as UTF-8 leaves the declaration as it was, so the bytes come first."""
    is_utf8 = data.decode(errors="ignore").encode() == data
    stated = asked or (None if data.startswith(_MARKS) or is_utf8 else declared)
    encoding = stated or encoding_of(path, io.BufferedReader(io.BytesIO(data)))
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise DatasetError(f"the encoding {encoding} is unknown; give --encoding") from error
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise DatasetError(
            f"line {line} of {path} is not in {encoding}; give --encoding, or save it as UTF-8"
        ) from error
    if "\0" in text:
        raise DatasetError(f"{path} is not text in {encoding}; give --encoding or --format")
    return text


def _check_target(job: TranslationJob) -> None:
    """Raise now what would otherwise stop the writing after all the work."""
    try:
        if job.target.exists():
            if job.source.exists() and job.target.samefile(job.source):
                raise DatasetError("IN and OUT are the same file")
            if not job.target.is_file():
                raise DatasetError(f"OUT must be a file, which {job.target} is not")
            if not job.overwrite:
                raise DatasetError(f"{job.target} exists; give --overwrite to replace it")
            job.target.open("ab").close()
        TemporaryFile(dir=job.target.resolve().parent).close()
    except (OSError, RuntimeError) as error:  # the second is for links that form a loop
        cause = getattr(error, "strerror", error)
        raise DatasetError(f"cannot write {job.target}: {cause}") from error


def _parameters(job: TranslationJob) -> dict[str, Any]:
    try:
        given = dict(checked_layer(check_json(json.loads(job.parameters)), "--parameters"))
    except ValueError as error:
        raise DatasetError(f"--parameters is not valid JSON: {error}") from error
    if name := next((name for name in _FLAGS if name in given), None):
        raise DatasetError(f"--parameters has `{name}`; give {_FLAGS[name]} instead")
    glossary = _glossary(job.glossary) if job.glossary else None
    flags = {"src_lang": job.src_lang, "tgt_lang": job.tgt_lang, "glossary": glossary}
    for name, value in flags.items():
        given |= {} if value is None else checked_layer({name: value}, _FLAGS[name])
    return given


def _glossary(path: Path) -> Any:
    """A JSON object, or a table of two columns that has no header."""
    text = _decoded(path, _bytes(path, MOST_TEXT), None)
    try:
        if path.suffix.lower() not in (".csv", ".tsv"):
            return check_json(json.loads(text))
        for delimiter in "\t;,":
            table = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            rows = [cells for row in table if (cells := [*filter(None, map(str.strip, row))])]
            if all(len(row) == 2 for row in rows):
                return dict(rows)
    except (ValueError, RecursionError, csv.Error) as error:
        raise DatasetError(f"--glossary: {path} cannot be read: {error}") from error
    raise DatasetError(f"--glossary: each row of {path} should be a term and its translation")


def _detected(segments: Sequence[Segment]) -> str:
    """By samples from all over, since a file may open with a title or names."""
    samples = segments[:: 1 + len(segments) // 40]
    language = detect(" ".join(plain(each)[:400] for each in samples)).language
    logger.info("The source seems to be in %s", language_name(language))
    return language


def _has_words(segment: Segment) -> bool:
    return any(isinstance(item, str) and any(map(str.isalpha, item)) for item in segment)


def _key(segment: Segment) -> Hashable:
    """What is equal in segments that the translator cannot tell apart."""
    return tuple(item if isinstance(item, str) else (item.kind, item.text) for item in segment)


async def _outcomes(
    settings: Settings, segments: Sequence[Segment], parameters: Parameters
) -> list[Outcome]:
    distinct = {_key(each): each for each in segments if _has_words(each)}
    if not distinct:
        logger.warning("There is no text to translate")
        return [Outcome(each) for each in segments]
    translated = await _translated(settings, [*distinct.values()], parameters)
    results = dict(zip(distinct, translated, strict=True))

    def outcome(segment: Segment) -> Outcome:
        if not (result := results.get(key := _key(segment))):
            return Outcome(segment)
        own = {a: b for a, b in zip(distinct[key], segment, strict=True) if isinstance(a, Mark)}
        items = result.segment and [it if isinstance(it, str) else own[it] for it in result.segment]
        return Outcome(items, result.notes)

    return [*map(outcome, segments)]


async def _translated(
    settings: Settings, segments: Sequence[Segment], parameters: Parameters
) -> list[Outcome]:
    """Each is a call of its own, so that no limit on a call bounds a file. They share batches."""
    places, outcomes = asyncio.Semaphore(rows_at_once(settings)), []

    async def run(segment: Segment) -> Outcome:
        try:
            async with places:
                (reply,) = await llm.replies(Call([plain(segment)], parameters, segments=[segment]))
        except ROW_ERRORS as error:
            return Outcome(None, [error.message(_FLAGS)])
        if not (reply.segment and plain(reply.segment).strip()):
            return Outcome(None, ["the model wrote nothing"])
        return Outcome(reply.segment, reply.warnings)

    async with AsyncLLM(settings) as llm:
        try:
            await llm.check(parameters)
        except ROW_ERRORS as error:
            raise DatasetError(error.message(_FLAGS)) from error
        with tqdm(total=len(segments), unit="segment") as progress:
            async with aclosing(in_order(segments, run, rows_ahead(settings))) as finished:
                async for outcome in finished:
                    outcomes.append(outcome)
                    progress.update()
    return outcomes
