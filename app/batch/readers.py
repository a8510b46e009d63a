"""Opens a dataset in the format that its name says."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TextIO

from ..errors import DatasetError
from . import columnar, workbooks
from .delimited import DELIMITERS, has_columns, read_delimited
from .job import BatchJob
from .rows import Dataset, Row, named
from .text_files import json_rows, line_rows, open_text

_JSON = (".json", ".jsonl", ".ndjson")
_DELIMITED = {".csv": DELIMITERS, ".tsv": "\t" + DELIMITERS, ".tab": "\t" + DELIMITERS}
_NOT_READ = (".zip", ".bz2", ".xz", ".zst", ".7z", ".tar", ".tgz", ".docx", ".doc", ".pdf", ".rtf")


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
        _refuse(job, "encoding", "delimiter", "sheet", "header", "no_header")
        shards = columnar.dataset_files(path) if path.is_dir() else [path]
        return Dataset(columnar.columnar_rows(shards))
    if kind in workbooks.SUFFIXES:
        _refuse(job, "encoding", "delimiter")
        return workbooks.read_workbook(job)
    _refuse(job, "sheet")
    file = files.enter_context(open_text(job))
    dataset = _from_text(job, file, kind)
    encoding = file.encoding.removesuffix("-sig")
    return replace(dataset, decisions=[f"the encoding {encoding}", *dataset.decisions])


def _from_text(job: BatchJob, file: TextIO, kind: str) -> Dataset:
    if kind in _JSON:
        _refuse(job, "delimiter", "header", "no_header")
        return Dataset(json_rows(file, job, document=kind == ".json"))
    if kind in _DELIMITED:
        return read_delimited(job, file, _DELIMITED[kind])
    other_columns = [name for name in job.asked_columns if not named(["inputs"], [name])]
    if (
        job.header
        or other_columns
        or (job.delimiter != "none" and (job.delimiter or has_columns(file)))
    ):
        return read_delimited(job, file, "\t")
    return Dataset(line_rows(file), ["one prompt on each line"])


def _refuse(job: BatchJob, *options: str) -> None:
    for option in options:
        if getattr(job, option):
            raise DatasetError(f"--{option.replace('_', '-')} does not apply to {job.source}")


def _rows(job: BatchJob, dataset: Dataset) -> Iterator[Row]:
    with _explained(job):
        yield from dataset.rows


@contextmanager
def _explained(job: BatchJob) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DatasetError(f"cannot read {job.source}: {cause}") from error
    except UnicodeError as error:
        raise DatasetError(f"{job.source} is damaged ({error}); save it again as UTF-8") from error
