"""Text files: their encoding, and the two kinds that are no tables, plain lines and JSON."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import islice, starmap
from typing import Any, TextIO

import ijson

from ...errors import DatasetError
from ..files import encoding_of
from .rows import FENCE, OBVIOUS_COLUMNS, BatchJob, DatasetRow, named, undecoded

SAMPLE_LINES, SAMPLE_WIDTH = 500, 400
BLOCK = 1 << 16


def open_text(job: BatchJob) -> TextIO:
    """Open a text file. Invalid bytes become lone surrogates, and spoil only their own row."""
    opener: Any = gzip.open if job.source.suffix.lower() == ".gz" else open
    try:
        with opener(job.source, "rb") as file:
            encoding = codecs.lookup(job.encoding or encoding_of(job.source, _sample(file))).name
        "".encode(encoding)  # some codecs are not for text
    except LookupError as error:
        raise DatasetError(f"--encoding {job.encoding} is unknown") from error
    errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    return io.TextIOWrapper(opener(job.source, "rb"), encoding, errors, newline="")


def _sample(file: io.BufferedReader) -> bytes:
    """The first lines that are not plain ASCII, however late they come."""
    lines = iter(partial(file.readline, SAMPLE_WIDTH), b"")
    wide = b"\0" in file.peek(4)[:4]  # no line can be left out of UTF-16
    return b"".join(islice((each for each in lines if wide or not each.isascii()), SAMPLE_LINES))


def _pieces(file: TextIO, job: BatchJob, longest: int = -1) -> Iterator[str]:
    """The file's lines from its start, a long one in pieces. A Markdown fence is an empty one."""
    file.seek(0)
    for text in iter(partial(file.readline, longest), ""):
        yield "\n" if FENCE.fullmatch(text) and not job.earlier else text


def line_rows(file: TextIO, job: BatchJob) -> Iterator[DatasetRow]:
    for line, text in enumerate(_pieces(file, job), 1):
        if text.strip():
            yield undecoded(line, text) or DatasetRow(line, {"inputs": text.strip()})


def has_json(file: TextIO, job: BatchJob) -> bool:
    """Whether a file of no known kind starts as JSON's objects do, or an array of rows."""
    start = list(islice(filter(None, map(str.strip, _pieces(file, job, BLOCK))), 3))
    file.seek(0)
    opens = re.match(r'\[?\s*\{\s*"[^"]*"\s*:|\[\s*"[^"]*"\s*,', "".join(start))
    return opens is not None and (start[0].endswith((*"{[,]}",)) or len(start[0]) > BLOCK // 2)


def json_rows(file: TextIO, job: BatchJob, document: bool) -> Iterator[DatasetRow]:
    """Read an array, JSON Lines, or an object around an array, whichever suffix the file has."""
    filled = filter(str.strip, _pieces(file, job, BLOCK))
    first, more = next(filled, ""), any(filled)
    whole_line = first.rstrip().endswith(("}", "]", '"')) and first.endswith(("\n", "\r"))
    if first.strip() != "[" and ((whole_line and more) or not document):
        yield from _json_lines(file, job)
    elif first.lstrip().startswith("["):
        yield from _array(file, job)
    elif first:
        yield from _object(file, job)


def _item(line: int, value: Any) -> DatasetRow:
    return DatasetRow(line, value if isinstance(value, dict) else {"inputs": value})


def _json_lines(file: TextIO, job: BatchJob) -> Iterator[DatasetRow]:
    for line, text in enumerate(_pieces(file, job), 1):
        try:
            if text.strip():
                yield undecoded(line, text) or _item(line, json.loads(text.lstrip("\ufeff")))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield DatasetRow(line, {"raw": text.strip()}, f"this line is not valid JSON: {cause}")


def _object(file: TextIO, job: BatchJob) -> Iterator[DatasetRow]:
    try:
        value = json.loads("".join(_pieces(file, job)))
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"the file is not valid JSON: {error}") from error
    lists = [v for v in value.values() if isinstance(v, list)] if isinstance(value, dict) else []
    wrapped = len(lists) == 1 and not named(value, job.asked_columns or OBVIOUS_COLUMNS)
    yield from (
        _item(place, item) for place, item in enumerate(lists[0] if wrapped else [value], 1)
    )


def _array(file: TextIO, job: BatchJob) -> Iterator[DatasetRow]:
    """Read a JSON array one item at a time. It ends at an error, past which items run together."""
    blocks = (text.encode(errors="surrogateescape") for text in _pieces(file, job, BLOCK))
    place = 0
    try:
        for place, item in enumerate(ijson.items(ijson.from_iter(blocks), "item"), 1):
            yield _item(place, _with_floats(item))
    except (ijson.JSONError, UnicodeError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        if "invalid char" in cause:  # Python writes NaN, which only its own parser reads
            with suppress(ValueError, RecursionError):
                items = json.loads("".join(_pieces(file, job)))
                yield from starmap(_item, enumerate(items[place:], place + 1))
                return
        yield DatasetRow(place + 1, error=f"the JSON cannot be read from this item on: {cause}")


def _with_floats(value: Any) -> Any:
    """ijson's own `use_float` would refuse integers of over 64 bits."""
    if isinstance(value, dict):
        return {key: _with_floats(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_floats(each) for each in value]
    return float(value) if isinstance(value, Decimal) else value
