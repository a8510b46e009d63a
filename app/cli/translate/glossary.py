"""The file that `--glossary` names: a JSON object, or a table of two columns."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from babel import Locale, UnknownLocaleError

from ...errors import DatasetError
from ...text.codes import two_letters
from ...validation import check_json
from ..batch.readers import open_dataset
from ..batch.rows import BatchJob

logger = logging.getLogger(__name__)

_HEADINGS = ("target", "target term", "translation")


def read_glossary(path: Path, target: str) -> Any:
    try:
        if path.suffix.lower() == ".json":
            return check_json(json.loads(path.read_bytes()))
        return _table(path, two_letters(target))
    except OSError as error:
        raise DatasetError(f"--glossary: cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"--glossary: {path} is not valid JSON in UTF-8: {error}") from error


def _table(path: Path, language: str) -> dict[str, str]:
    terms: dict[str, str] = {}
    with open_dataset(BatchJob(path, path, no_header=True)) as dataset:
        for row in dataset.rows:
            place = f"--glossary: line {row.line} of {path}"
            cells = [text for cell in row.fields.values() if (text := str(cell).strip())]
            if row.error or len(cells) != 2:
                cause = row.error or f"expected a term and its translation; got {cells!r:.80}"
                raise DatasetError(f"{place}: {cause}")
            term, translation = cells
            if not terms and _is_heading(translation, language) and not _is_heading(term, language):
                logger.info("%s is taken for a header", place)
            elif terms.setdefault(term, translation) != translation:
                raise DatasetError(f"{place} gives {term!r} a second translation")
    return terms


def _is_heading(cell: str, language: str) -> bool:
    """Whether it could head the translations, as `de`, "German" and "Deutsch" could."""
    headings = [*_HEADINGS]
    with suppress(UnknownLocaleError, ValueError):
        headings.append(str(Locale(language).language_name).lower())
    return cell.lower() in headings or two_letters(cell) == language
