"""A text file's bytes as text."""

import codecs
import gzip
import io
from functools import partial
from itertools import islice
from typing import Any, TextIO

import chardet

from ..errors import DatasetError
from .job import BatchJob

SAMPLE_LINES, SAMPLE_WIDTH = 500, 400
CLOSE = 0.95  # of the best guess's confidence
FEW = 4  # bytes beyond ASCII, fewer than which say too little for any code page but the commonest

_UNICODE = ["utf-8", "utf-8-sig", *(f"utf-{n}{e}" for n in (16, 32) for e in ("", "le", "be"))]
_WINDOWS = [*(f"cp{page}" for page in range(1250, 1259)), "cp874", "cp932", "cp949", "gb18030"]
_RARER = ["big5hkscs", "mac-roman", "cp850", "cp866", "iso8859-2", "koi8-r", "euc-jp"]


def open_text(job: BatchJob) -> TextIO:
    """Open a text file. Invalid bytes become lone surrogates, and spoil only their own row."""
    opener: Any = gzip.open if job.source.suffix.lower() == ".gz" else open
    try:
        with opener(job.source, "rb") as file:
            encoding = codecs.lookup(job.encoding or _encoding(job, file)).name
        "".encode(encoding)  # some codecs are not for text
    except LookupError as error:
        raise DatasetError(f"--encoding {job.encoding} is unknown") from error
    errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    return io.TextIOWrapper(opener(job.source, "rb"), encoding, errors, newline="")


def _encoding(job: BatchJob, file: io.BufferedReader) -> str:
    """chardet's answer, if it is sure. Lines of plain ASCII would only dilute its evidence."""
    lines = iter(partial(file.readline, SAMPLE_WIDTH), b"")
    wide = b"\0" in file.peek(4)[:4]  # no line can be left out of UTF-16
    sample = b"".join(islice((each for each in lines if wide or not each.isascii()), SAMPLE_LINES))
    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        compat_names=False,
        include_encodings=_UNICODE + _WINDOWS + _RARER,
        no_match_encoding=None,
    )
    if not (best := guesses[0]["encoding"]):
        raise DatasetError(
            f"{job.source} is not text in a known encoding; give --encoding, or if it is an "
            "archive or a workbook, give it that suffix"
        )
    if best.startswith("utf"):
        return best
    close = [e["encoding"] for e in guesses if e["confidence"] >= CLOSE * guesses[0]["confidence"]]
    likely = [name for name in close if name and name in _WINDOWS] or [best]
    likely += ["cp1252"] * (sum(byte > 0x7F for byte in sample) < FEW and "cp1252" not in likely)
    as_utf8 = (line.decode(errors="replace") for line in sample.splitlines())
    in_utf8 = ["\ufffd" not in text for text in as_utf8 if not text.isascii()]
    likely += ["utf-8"] * (10 * sum(in_utf8) > len(in_utf8))  # as when two files were joined
    if len({sample.decode(name, "replace") for name in likely}) > 1:
        raise DatasetError(
            f"{job.source} could be in {' or '.join(likely)}; say which with --encoding, or save "
            "it as UTF-8"
        )
    return likely[0]
