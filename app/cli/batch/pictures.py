"""`--picture-column`: a row's pictures, from files beside the dataset or from the cell itself."""

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import InvalidRequestError, PictureError
from .prompts import RowPrompt, given_in, parsed
from .rows import BatchJob, DatasetRow

Source = Path | str  # a file, or a `data:` URL

_ADDRESS = re.compile(r"[a-z][a-z\d+.-]+://", re.IGNORECASE)


def pictures_of(row: DatasetRow, job: BatchJob) -> list[Source]:
    cell = parsed(given_in(row.fields, job.picture_column)) if job.picture_column else None
    listed = cell if isinstance(cell, list) else [cell]
    return [source for each in listed if (source := _source(each, job.source.parent))]


def _source(given: Any, folder: Path) -> Source | None:
    if isinstance(given, dict) and given.keys() == {"bytes", "path"}:  # as `datasets` stores one
        given = given["bytes"] or given["path"]
    if isinstance(given, bytes):
        return f"data:;base64,{base64.b64encode(given).decode()}" if given else None
    if not isinstance(given, str | None):
        raise PictureError(f"a picture must be a file's name or a `data:` URL, got {given!r:.80}")
    if not (text := (given or "").strip()):
        return None
    if _ADDRESS.match(text):
        raise PictureError(f"no address is fetched; download {text!r:.200}, and name its file")
    return text if text[:5].lower() == "data:" else folder / text


def file_digests(pictures: Sequence[Source]) -> list[str]:
    return [_digest(each) for each in pictures if isinstance(each, Path)]


def _digest(path: Path) -> str:
    try:
        if not path.is_file():  # a pipe or a device might never end
            raise PictureError(f"there is no file {str(path)!r:.300}")
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()
    except OSError as error:
        raise PictureError(f"cannot read {str(path)!r:.300}: {error.strerror}") from None


def with_pictures(prompt: RowPrompt, pictures: Sequence[Source]) -> RowPrompt:
    """The prompt, with the pictures at the start of the user's first turn."""
    if not pictures:
        return prompt
    turns = list(prompt.inputs) if isinstance(prompt.inputs, list) else []
    for place, turn in enumerate(turns):
        if isinstance(turn, dict) and turn.get("role") == "user":
            said = turn.get("content")
            parts = [{"type": "image_url", "image_url": each} for each in pictures]
            # As a parameter, the template's start would go before the pictures.
            rest = [prompt.prefix or "", *(said if isinstance(said, list) else [said])]
            turns[place] = turn | {"content": [*parts, *rest]}
            return replace(prompt, inputs=turns, prefix="")
    raise InvalidRequestError(
        "pictures need a user's turn: a prompt that is not empty, and no `return_full_text`"
    )


def without_bytes(cell: Any) -> Any:
    """A cell as the results repeat it, lest they be larger than the dataset."""
    if isinstance(cell, dict):
        return {key: without_bytes(each) for key, each in cell.items()}
    if isinstance(cell, list):
        return [without_bytes(each) for each in cell]
    return f"sha256:{hashlib.sha256(cell).hexdigest()}" if isinstance(cell, bytes) else cell
