"""The file to translate: its format, its bytes and its text."""

import codecs
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

from ... import formats
from ...errors import DatasetError
from ...formats import html, markdown
from ...formats import text as plain_text
from ...formats.files import MOST_TEXT, Language, SourceFile, line_numbers, spliced
from ...formats.html_page import html_bytes
from ...text.segments import Passage
from ..files import encoding_of, optional_library
from ..flags import SUFFIXES
from .job import TranslationJob

logger = logging.getLogger(__name__)

_FORMATS = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}
_TO_CONVERT = dict.fromkeys((".doc", ".odt", ".rtf", ".pdf", ".pages"), ".docx")
_TO_CONVERT |= {".mo": ".po", ".ass": ".srt", ".ssa": ".srt", ".sub": ".srt"}
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_document(job: TranslationJob) -> SourceFile:
    name = _format(job)
    if job.fuzzy and name != "po":
        raise DatasetError("--fuzzy is only for gettext's files")
    if job.encoding and name == "docx":
        raise DatasetError("--encoding is not for Word's files, which state their own")
    read = _reader(name, job)
    try:
        return read()
    except DatasetError as error:
        raise DatasetError(f"{job.source}: {error}") from error


def _reader(name: str, job: TranslationJob) -> Callable[[], SourceFile]:
    target = Language.of(job.tgt_lang)
    if name == "docx":
        word = _module("word")
        return partial(word.read, _bytes(job.source, word.MOST_UNPACKED), target)
    data = _bytes(job.source, MOST_TEXT)
    if name == "po":
        gettext, source = _module("gettext"), Language.of(job.src_lang) if job.src_lang else None
        text = _decoded(job.source, data, job.encoding, gettext.declared_encoding(data))
        return partial(gettext.read, text, source, target, job.fuzzy)
    passages, encode = _spliced_format(name, target)
    mark = codecs.BOM_UTF8 if data.startswith(_MARKS) else b""
    text = _decoded(job.source, data, job.encoding)
    return partial(spliced, text, passages, lambda written: mark + encode(written))


def _spliced_format(
    name: str, target: Language
) -> tuple[Callable[[str], list[Passage]], Callable[[str], bytes]]:
    """The finder of a text's passages, and the writer of its bytes."""
    if name == "html":
        return html.passages, partial(html_bytes, language=target)
    if name == "srt":
        return _module("subtitles").srt_passages, str.encode
    if name == "vtt":
        subtitles = _module("subtitles")
        return subtitles.vtt_passages, partial(subtitles.vtt_bytes, language=target)
    return (markdown.passages if name == "markdown" else plain_text.passages), str.encode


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
    encoding = asked or encoding_of(path, data, declared)
    if not data.isascii():
        logger.info("Reading %s with the encoding %s", path, encoding)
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
        line = line_numbers(text)(text.index("\0"))
        raise DatasetError(
            f"line {line} of {path} has a NUL, so it is not text; give --encoding or --format"
        )
    return text
