"""Parquet and Arrow files, and the folders of Arrow files that `datasets` saves."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import DatasetError
from .rows import Row, optional_library

SUFFIXES = (".parquet", ".arrow", ".feather")
ROWS_AT_ONCE = 256


def columnar_rows(paths: Sequence[Path]) -> Iterator[Row]:
    records = (record for path in paths for record in _records(path))
    return (Row(place, fields) for place, fields in enumerate(records, 1))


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
                for start in range(0, len(batch), ROWS_AT_ONCE):
                    yield from batch.slice(start, ROWS_AT_ONCE).to_pylist()
    except (arrow.ArrowException, OSError) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise DatasetError(f"cannot read {path} as {kind}: {error}") from error


def _parquet_batches(file: Any) -> Any:
    parquet = optional_library("pyarrow.parquet", "parquet")
    reader = parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    return reader.iter_batches(ROWS_AT_ONCE)


def _arrow_batches(arrow: Any, file: Any) -> Any:
    """`datasets` writes Arrow's stream format, and Feather its file format, under one suffix."""
    if not file.peek(6).startswith(b"ARROW1"):
        return arrow.ipc.open_stream(file)
    reader = arrow.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))
