"""Text files: their bytes as text, and the rows of those with lines or JSON."""

import codecs
import gzip
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import starmap
from typing import Any, TextIO

import charset_normalizer
import ijson

from ..errors import DatasetError
from .job import BatchJob
from .rows import OBVIOUS_COLUMNS, Row, named, undecoded

BLOCK = 1 << 16
SAMPLE = 1 << 20  # bytes, from which the encoding is told
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "cp1252"]


def open_text(job: BatchJob) -> TextIO:
    """Open a text file. Invalid bytes become lone surrogates, and spoil only their own row."""
    opener: Any = gzip.open if job.source.suffix.lower() == ".gz" else open
    with opener(job.source, "rb") as file:
        sample = file.read(SAMPLE)
    try:
        encoding = codecs.lookup(job.encoding or _encoding(job, sample)).name
        "".encode(encoding)  # some codecs are not for text
    except LookupError as error:
        raise DatasetError(f"--encoding {job.encoding} is unknown") from error
    errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    return io.TextIOWrapper(opener(job.source, "rb"), encoding, errors, newline="")


def _encoding(job: BatchJob, sample: bytes) -> str:
    end = len(sample)
    while len(sample) == SAMPLE and end > 4 and sample[end - 1] > 0x7F:  # not within a character
        end -= 4
    matches = charset_normalizer.from_bytes(
        sample[:end], threshold=0.5, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    # Bytes that make sense as UTF-8 are no accident, whatever else they could be.
    if best := max(matches, key=lambda match: match.encoding == "utf_8", default=None):
        return best.encoding
    raise DatasetError(
        f"{job.source} is not text in Unicode or Windows-1252; give --encoding, or if it is an "
        "archive or a workbook, give it that suffix"
    )


def line_rows(file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(file, 1):
        if text.strip():
            yield undecoded(line, text) or Row(line, {"inputs": text.strip()})


def json_rows(file: TextIO, job: BatchJob, document: bool) -> Iterator[Row]:
    """Read an array, JSON Lines, or an object around an array, whichever suffix the file has."""
    first = next((text for text in iter(lambda: file.readline(BLOCK), "") if text.strip()), "")
    more = any(text.strip() for text in iter(lambda: file.readline(BLOCK), ""))
    file.seek(0)
    whole_line = first.rstrip().endswith(("}", "]", '"')) and first.endswith(("\n", "\r"))
    if first.strip() != "[" and ((whole_line and more) or not document):
        yield from _json_lines(file)
    elif first.lstrip().startswith("["):
        yield from _array(file)
    elif first:
        yield from _object(file, job)


def _item(line: int, value: Any) -> Row:
    return Row(line, value if isinstance(value, dict) else {"inputs": value})


def _json_lines(file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(file, 1):
        try:
            if text.strip():
                yield undecoded(line, text) or _item(line, json.loads(text.lstrip("\ufeff")))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield Row(line, {"raw": text.strip()}, f"this line is not valid JSON: {cause}")


def _object(file: TextIO, job: BatchJob) -> Iterator[Row]:
    try:
        value = json.load(file)
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"the file is not valid JSON: {error}") from error
    lists = [v for v in value.values() if isinstance(v, list)] if isinstance(value, dict) else []
    wrapped = len(lists) == 1 and not named(value, job.asked_columns or OBVIOUS_COLUMNS)
    yield from (
        _item(place, item) for place, item in enumerate(lists[0] if wrapped else [value], 1)
    )


def _array(file: TextIO) -> Iterator[Row]:
    """Read a JSON array one item at a time. It ends at an error, past which items run together."""
    blocks = (text.encode(errors="surrogateescape") for text in iter(partial(file.read, BLOCK), ""))
    place = 0
    try:
        for place, item in enumerate(ijson.items(ijson.from_iter(blocks), "item"), 1):
            yield _item(place, _with_floats(item))
    except (ijson.JSONError, UnicodeError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        if "invalid char" in cause:  # Python writes NaN, which only its own parser reads
            with suppress(ValueError, RecursionError):
                file.seek(0)
                yield from starmap(_item, enumerate(json.load(file)[place:], place + 1))
                return
        yield Row(place + 1, error=f"the JSON cannot be read from this item on: {cause}")


def _with_floats(value: Any) -> Any:
    """ijson's own `use_float` would refuse integers of over 64 bits."""
    if isinstance(value, dict):
        return {key: _with_floats(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_floats(each) for each in value]
    return float(value) if isinstance(value, Decimal) else value
