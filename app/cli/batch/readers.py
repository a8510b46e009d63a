"""The opening of a dataset, in the format that its name says. Parquet and Arrow are read here."""

import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from ...errors import DatasetError
from ..files import optional_library
from . import workbooks
from .delimited import DELIMITERS, delimiter_of, read_delimited
from .rows import (
    MOST_HELD,
    OBVIOUS_COLUMNS,
    BatchJob,
    Dataset,
    DatasetRow,
    Shown,
    first_rows,
    named,
)
from .text_files import has_json, json_rows, line_rows, open_text

_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = {".csv": DELIMITERS, ".tsv": "\t" + DELIMITERS, ".tab": "\t" + DELIMITERS}
_NOT_READ = (
    *(".zip", ".bz2", ".xz", ".zst", ".7z", ".tar", ".tgz"),
    *(".docx", ".doc", ".odt", ".pages", ".pdf", ".rtf"),
)
_FOR_TABLES, _FOR_TEXT_TABLES = ("header", "no_header"), ("delimiter", "quoting")
_FOR_WORKBOOKS = ("sheet", "stored_values")

_COLUMNAR = (".parquet", ".arrow", ".feather")
ROWS_AT_ONCE = 256


@contextmanager
def open_dataset(job: BatchJob) -> Iterator[Dataset]:
    with ExitStack() as files:
        with _explained(job):
            dataset = _open(job, files)
        yield replace(dataset, rows=_rows(job, dataset))


def _open(job: BatchJob, files: ExitStack) -> Dataset:
    path, zipped = job.source, job.source.suffix.lower() == ".gz"
    kind = (path.with_suffix("") if zipped else path).suffix.lower()
    if kind in _NOT_READ or (zipped and kind in (*_COLUMNAR, *workbooks.SUFFIXES)):
        raise DatasetError(
            f"{path} is an archive or a formatted document; unpack it or save as text"
        )
    if path.is_dir() or kind in _COLUMNAR:
        _refuse(job, "encoding", *_FOR_TEXT_TABLES, *_FOR_WORKBOOKS, *_FOR_TABLES)
        shards = dataset_files(path) if path.is_dir() else [path]
        return Dataset(columnar_rows(shards))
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


def _rows(job: BatchJob, dataset: Dataset) -> Iterator[DatasetRow]:
    with _explained(job):
        yield from _with_columns(iter(dataset.rows), job)


def _with_columns(rows: Iterator[DatasetRow], job: BatchJob) -> Iterator[DatasetRow]:
    """Tell each row what the first ones show, lest one that lacks its prompt use another field."""
    top = first_rows(rows)
    with_text, lead = set[str](), Counter[str]()
    for row in top:
        pictured = job.picture_column_in(row.fields)
        fields = {name: value for name, value in row.fields.items() if name != pictured}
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


def columnar_rows(paths: Sequence[Path]) -> Iterator[DatasetRow]:
    records = (record for path in paths for record in _records(path))
    return (DatasetRow(place, fields) for place, fields in enumerate(records, 1))


def dataset_files(folder: Path) -> list[Path]:
    """The shards that `save_to_disk` wrote, in order. Cached files beside them are left out."""
    try:
        if (listing := folder / "dataset_dict.json").exists():
            splits = json.loads(listing.read_bytes())["splits"]
            if len(splits) != 1:
                among = ", ".join(str(folder / split) for split in splits)
                raise DatasetError(f"{folder} has several splits; give one as IN: {among}")
            folder /= splits[0]
        shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [folder / shard["filename"] for shard in shards]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DatasetError(
            f"{folder} is a folder, but not one that `save_to_disk` wrote; give a file as IN"
        ) from error


def _records(path: Path) -> Iterator[dict[str, Any]]:
    arrow, is_parquet = optional_library("pyarrow", "parquet"), path.suffix.lower() == ".parquet"
    try:
        with path.open("rb") as file:
            for batch in _parquet_batches(file) if is_parquet else _arrow_batches(arrow, file):
                step = _at_once(len(batch), batch.nbytes)
                for start in range(0, len(batch), step):
                    yield from batch.slice(start, step).to_pylist()
    except (arrow.ArrowException, OSError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise DatasetError(f"cannot read {path} as {kind}: {error}") from error


def _parquet_batches(file: Any) -> Any:
    parquet = optional_library("pyarrow.parquet", "parquet")
    reader = parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    groups = map(reader.metadata.row_group, range(reader.num_row_groups))
    steps = (_at_once(each.num_rows, each.total_byte_size) for each in groups if each.num_rows)
    return reader.iter_batches(min(steps, default=ROWS_AT_ONCE))


def _at_once(rows: int, size: int) -> int:
    """How many to convert at once, of rows that have this size in all."""
    return max(1, min(ROWS_AT_ONCE, MOST_HELD * rows // (size + 1)))


def _arrow_batches(arrow: Any, file: Any) -> Any:
    """`datasets` writes Arrow's stream format, and Feather its file format, under one suffix."""
    if not file.peek(6).startswith(b"ARROW1"):
        return arrow.ipc.open_stream(file)
    reader = arrow.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))
