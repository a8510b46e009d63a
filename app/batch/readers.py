"""Opens a dataset in the format that its name says."""

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import TextIO

from ..errors import DatasetError
from . import columnar, workbooks
from .delimited import DELIMITERS, delimiter_of, read_delimited
from .encodings import open_text
from .job import BatchJob
from .rows import OBVIOUS_COLUMNS, ROWS_TO_COLUMN, Dataset, Row, Shown, named
from .text_files import has_json, json_rows, line_rows

_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = {".csv": DELIMITERS, ".tsv": "\t" + DELIMITERS, ".tab": "\t" + DELIMITERS}
_NOT_READ = (".zip", ".bz2", ".xz", ".zst", ".7z", ".tar", ".tgz", ".docx", ".doc", ".pdf", ".rtf")
_FOR_TABLES, _FOR_TEXT_TABLES = ("header", "no_header"), ("delimiter", "quoting")
_FOR_WORKBOOKS = ("sheet", "stored_values")


@contextmanager
def open_dataset(job: BatchJob) -> Iterator[Dataset]:
    with ExitStack() as files:
        with _explained(job):
            dataset = _open(job, files)
        yield replace(dataset, rows=_rows(job, dataset))


def _open(job: BatchJob, files: ExitStack) -> Dataset:
    path, zipped = job.source, job.source.suffix.lower() == ".gz"
    kind = (path.with_suffix("") if zipped else path).suffix.lower()
    if kind in _NOT_READ or (zipped and kind in (*columnar.SUFFIXES, *workbooks.SUFFIXES)):
        raise DatasetError(
            f"{path} is an archive or a formatted document; unpack it or save as text"
        )
    if path.is_dir() or kind in columnar.SUFFIXES:
        _refuse(job, "encoding", *_FOR_TEXT_TABLES, *_FOR_WORKBOOKS, *_FOR_TABLES)
        shards = columnar.dataset_files(path) if path.is_dir() else [path]
        return Dataset(columnar.columnar_rows(shards))
    if kind in workbooks.SUFFIXES:
        _refuse(job, "encoding", *_FOR_TEXT_TABLES)
        return workbooks.read_workbook(job)
    _refuse(job, *_FOR_WORKBOOKS)
    file = files.enter_context(open_text(job))
    dataset = _from_text(job, file, kind)
    encoding = file.encoding.removesuffix("-sig")
    return replace(dataset, decisions=[f"the encoding {encoding}", *dataset.decisions])


def _from_text(job: BatchJob, file: TextIO, kind: str) -> Dataset:
    if kind in _DELIMITED:
        return read_delimited(job, file, _DELIMITED[kind])
    if kind in _JSON or (not (job.delimiter or job.earlier) and has_json(file, job)):
        _refuse(job, *_FOR_TABLES, *_FOR_TEXT_TABLES)
        return Dataset(json_rows(file, job, document=kind not in (".jsonl", ".ndjson")))
    found = None if job.delimiter else delimiter_of(job, file)
    other_columns = [name for name in job.asked_columns if not named(["inputs"], [name])]
    if found or job.header or other_columns or job.delimiter not in (None, "none"):
        return read_delimited(job, file, found or "\t")
    _refuse(job, "quoting")
    return Dataset(line_rows(file, job), ["one prompt on each line"])


def _refuse(job: BatchJob, *options: str) -> None:
    for option in options:
        if getattr(job, option):
            raise DatasetError(f"--{option.replace('_', '-')} does not apply to {job.source}")


def _rows(job: BatchJob, dataset: Dataset) -> Iterator[Row]:
    with _explained(job):
        yield from _with_columns(iter(dataset.rows))


def _with_columns(rows: Iterator[Row]) -> Iterator[Row]:
    """Tell each row what the first ones show, lest one that lacks its prompt use another field."""
    top = list(islice(rows, ROWS_TO_COLUMN))
    with_text, lead = set[str](), Counter[str]()
    for fields in (row.fields for row in top):
        with_text |= {name for name, value in fields.items() if _is_text(value)}
        chosen = named(fields, OBVIOUS_COLUMNS)
        lead.update({name: 1 if name == chosen else -1 for name in fields})
    possible = with_text or set(lead)
    text_column = possible.pop() if len(possible) == 1 else None
    passed_over = {name for name, count in lead.items() if count < 0}
    for row in chain(top, rows):
        row.text_column, row.passed_over = text_column, passed_over
        yield row


def _is_text(value: object) -> bool:
    if isinstance(value, str):
        return bool(value.strip()) and not isinstance(value, Shown)
    return isinstance(value, list)


@contextmanager
def _explained(job: BatchJob) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DatasetError(f"cannot read {job.source}: {cause}") from error
    except UnicodeError as error:
        raise DatasetError(f"{job.source} is damaged ({error}); save it again as UTF-8") from error
