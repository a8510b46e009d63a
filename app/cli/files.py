"""What the commands do with any file: tell its encoding, load its library, and write it whole."""

import importlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import ModuleType

import chardet

from ..errors import DatasetError, needs_extra

logger = logging.getLogger(__name__)

SURE = 0.75  # chardet's confidence in Unicode, and in what a page declares, is above this
# A byte beyond ASCII, with the next. So few different ones fit almost any code page.
_EVIDENCE, FEW = re.compile(rb"[\x80-\xff]."), 8


@lru_cache(1)  # a batch opens its file twice, and should warn once
def encoding_of(path: Path, sample: bytes, declared: str | None = None) -> str:
    """chardet's answer. What a file has `declared` yields to Unicode, as editors leave it be."""
    found = chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=("hz", "utf-7"),  # which plain ASCII can look like
    )
    if not (encoding := found["encoding"]):
        raise DatasetError(
            f"{path} is not text in a known encoding; give --encoding, or if it is an archive or "
            "a workbook, give it that suffix"
        )
    if declared and not encoding.startswith("utf"):
        return declared
    if sample and found["confidence"] < SURE:
        if len({each[0] for each in islice(_EVIDENCE.finditer(sample), 1000)}) < FEW:
            encoding = "cp1252"
        logger.warning(
            "%s is not all in UTF-8, and its encoding is guessed to be %s; if its letters come "
            "out wrong, save it as UTF-8 or give --encoding",
            path,
            encoding,
        )
    return encoding


def optional_library(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DatasetError(needs_extra("this file", extra)) from error


@contextmanager
def replaced(path: Path) -> Iterator[Path]:
    """A place to write a file, which then takes `path`'s place whole, or not at all."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        if path.exists():  # so that private results stay private
            unfinished.touch()
            shutil.copymode(path, unfinished)
        yield unfinished
        with unfinished.open("ab") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise DatasetError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            unfinished.unlink()
