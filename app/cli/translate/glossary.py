"""The file that `--glossary` names: a JSON object, or a table of terms and their translations."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from babel import Locale, UnknownLocaleError

from ...errors import DatasetError
from ...text.codes import is_language, language_name, two_letters
from ...validation import check_json
from ..batch.delimited import ONE_COLUMN
from ..batch.readers import open_dataset
from ..batch.rows import BatchJob

HEADER_WITHIN = 10  # rows, since a title may stand above it

_PLAIN_ADVICE = "; save the terms alone, as CSV in UTF-8"
_Row = tuple[int, list[str]]  # a line's number, and its cells


def read_glossary(path: Path, source: str | None, target: str) -> Any:
    try:
        if path.suffix.lower() == ".json":
            return check_json(json.loads(path.read_bytes()))
        return _terms(path, None if source == "auto" else source, target)
    except DatasetError as error:  # the readers of tables advise flags that only `batch` has
        cause = re.sub(r"; [^;]*--(?:sheet|encoding).*", _PLAIN_ADVICE, str(error))
        raise DatasetError(f"--glossary: {cause}") from error
    except OSError as error:
        raise DatasetError(f"--glossary: cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"--glossary: {path} is not valid JSON in UTF-8: {error}") from error


def _terms(path: Path, source: str | None, target: str) -> dict[str, str]:
    terms: dict[str, str] = {}
    for line, cells in _chosen(_rows(path), source, target):
        if len(cells) != 2:
            raise DatasetError(
                f"line {line} of {path} should be a term and its translation, or a "
                f"header with the source's language and {language_name(target)}; got {cells!r:.80}"
            )
        if terms.setdefault(cells[0], cells[1]) != cells[1]:
            raise DatasetError(f"line {line} of {path} translates {cells[0]!r} again")
    if not terms:
        raise DatasetError(f"{path} has no term with a translation")
    return terms


def _rows(path: Path, delimiter: str | None = None) -> list[_Row]:
    rows = []
    with open_dataset(BatchJob(path, path, no_header=True, delimiter=delimiter)) as dataset:
        if not delimiter and ONE_COLUMN in dataset.decisions:  # `tea, Tee` looks like a sentence
            return _rows(path, ",")
        for row in dataset.rows:
            if row.error:
                raise DatasetError(f"line {row.line} of {path}: {row.error}")
            rows.append((row.line, row.fields))
    columns = sorted({name for _, row in rows for name in row}, key=lambda name: (len(name), name))
    return [(line, [" ".join(str(row.get(c, "")).split()) for c in columns]) for line, row in rows]


def _chosen(rows: Sequence[_Row], source: str | None, target: str) -> list[_Row]:
    """The two columns that a header names, where both are filled; or else every filled cell."""
    for below, (_, header) in enumerate(rows[:HEADER_WITHIN], 1):
        new = [at for at, it in enumerate(header) if _heads(it, target, "target", "translation")]
        old = [at for at, it in enumerate(header) if _heads(it, source, "source", "term")]
        if new and (old := [at for at in old if at not in new]):
            pairs = ((line, [cells[old[0]], cells[new[0]]]) for line, cells in rows[below:])
            return [(line, pair) for line, pair in pairs if all(pair)]
    return [(line, [*filter(None, cells)]) for line, cells in rows]


def _heads(cell: str, language: str | None, *words: str) -> bool:
    """Whether it is one of the words or names the language, as `de`, "German" and "Deutsch" do."""
    if cell.lower().removesuffix(" term") in words:
        return True
    if not language:
        return is_language(two_letters(cell))
    with suppress(UnknownLocaleError, ValueError):
        if cell.lower() == str(Locale(two_letters(language)).language_name).lower():
            return True
    return two_letters(cell) == two_letters(language)
