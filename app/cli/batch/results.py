"""The output file: a line for each row, in order, so that it says by itself how far a run got."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from ...errors import DatasetError, DeadlineError, GenerationError, PictureError
from ..files import replaced
from .pictures import file_digests, pictures_of, without_bytes
from .prompts import is_openai_request
from .rows import BatchJob, DatasetRow, kept_name

PASSING = (DeadlineError.kind, GenerationError.kind)  # errors that are no fault of the row
DIGESTS = "picture_sha256"  # under `details`, of the files that a row named
_ADDED = ("generated_text", "details", "error", "line")


@dataclass(frozen=True, slots=True)
class RowResult:
    """What a line of the output says, in our form or in OpenAI's."""

    fields: dict[str, Any]  # the row's own
    text: str | None
    was_cut: bool
    warnings: Sequence[str]
    error: str | None
    error_type: str | None
    digests: Sequence[str] = ()


def result_of(line: dict[str, Any]) -> RowResult:
    if "error" not in line or isinstance(line["error"], str):
        fields = {name: value for name, value in line.items() if name not in _ADDED}
        details = line.get("details", {})
        was_cut, warnings = details.get("finish_reason") == "length", details.get("warnings", ())
        text, error = line.get("generated_text"), line.get("error")
        error_type, digests = details.get("error_type"), details.get(DIGESTS, ())
        return RowResult(fields, text, was_cut, warnings, error, error_type, digests)
    body = line["response"]["body"]
    fields = {"custom_id": line.get("custom_id")}
    if vectors := [each["embedding"] for each in body.get("data", ())]:
        fields["embedding"] = vectors[0] if len(vectors) == 1 else vectors
    return RowResult(
        fields,
        *_text_and_cut(body),
        body.get("warnings") or (),
        line["error"] and line["error"]["message"],
        line["error"] and line["error"].get("code"),
    )


def _text_and_cut(body: dict[str, Any]) -> tuple[str | None, bool]:
    """The text of one of OpenAI's replies, and whether it reached its token limit."""
    if body.get("object") == "response":
        texts = [each["content"][0]["text"] for each in body["output"] if each["type"] == "message"]
        return "".join(texts) if texts else None, body["status"] == "incomplete"
    choices = body.get("choices", [])
    texts = [each["message"]["content"] if "message" in each else each["text"] for each in choices]
    return texts[0] if texts else None, any(each["finish_reason"] == "length" for each in choices)


def _encoded(fields: dict[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        return to_jsonable_python(value, bytes_mode="base64", fallback=str)

    return json.dumps(fields, ensure_ascii=False, default=plain).encode(errors="backslashreplace")


def _opening(row: DatasetRow, job: BatchJob) -> bytes:
    """How a row's line starts. Its own fields stay, under another name if ours would hide them."""
    if is_openai_request(row, job):
        return _encoded({"custom_id": row.fields["custom_id"]})[:-1] + b", "
    pictured = job.picture_column_in(row.fields)
    fields = {
        kept_name(name, _ADDED, row.fields): without_bytes(value) if name == pictured else value
        for name, value in row.fields.items()
    }
    return _encoded(fields)[:-1] + (b", " if fields else b"")


class Results:
    """An output file, with counts of its rows and of what went wrong in them."""

    def __init__(self, file: BinaryIO, job: BatchJob) -> None:
        self._file, self._job = file, job
        self.rows = self.failures = self.passing = self.cut = self.warned = 0
        self.changed = self.gone = 0  # finished rows, by what has become of their pictures
        self.retries: deque[tuple[int, DatasetRow]] = deque()  # rows to run again, by their places
        self._retried: dict[int, bytes] = {}  # their new lines

    def remaining(self, rows: Iterator[DatasetRow]) -> Iterator[DatasetRow]:
        """The rows to run: `retries`, then the rest. Only half a line of ours is ever removed."""
        self._file.seek(end := 0)
        for line in self._file:
            row = next(rows, None)
            opening = _opening(row, self._job) if row else b"\0"
            added = line[len(opening) :]
            if row and not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                self._file.truncate(end)
                rows = chain([row], rows)
                break
            if not (row and line.startswith(opening) and (result := _ours(added))):
                raise DatasetError(
                    f"line {self.rows + 1} of {self._file.name} is not a result for this input, "
                    "as it is read now; give the flags that began it, or choose another output file"
                )
            end += len(line)
            asked = self._job.retry_failed and result.error is not None
            if asked or self._is_passing(result) or self._has_changed(row, result):
                self.retries.append((self.rows, row))
            else:
                self._count(result)
            self.rows += 1
        return chain([row for _, row in self.retries], rows)

    def add(self, row: DatasetRow, added: dict[str, Any]) -> None:
        """Keep the result of the next of the `remaining` rows."""
        line = _opening(row, self._job) + _encoded(added)[1:] + b"\n"
        self._count(result_of(added))
        if self.retries:
            self._retried[self.retries.popleft()[0]] = line
        else:
            self._file.write(line)
            self._file.flush()
            self.rows += 1

    def close(self) -> None:
        """Put the retried rows in their places, through a copy, so that none can be lost."""
        self._file.close()
        if self._retried:
            path = self._job.target.resolve()
            with replaced(path) as copy, path.open("rb") as old, copy.open("wb") as new:
                new.writelines(self._retried.get(place, line) for place, line in enumerate(old))
            self._retried = {}

    def _has_changed(self, row: DatasetRow, result: RowResult) -> bool:
        """Whether a picture's file has. If one is gone, an error would replace a good answer."""
        if not result.digests or self._job.resume_anyway:
            return False
        try:
            changed = file_digests(pictures_of(row, self._job)) != result.digests
        except PictureError:
            self.gone += 1
            return False
        self.changed += changed
        return changed

    def _is_passing(self, result: RowResult) -> bool:
        # An earlier release's output may have no record, and so nothing to tell its model by.
        return result.error_type in PASSING and not self._job.earlier

    def _count(self, result: RowResult) -> None:
        self.failures += result.error is not None
        self.passing += self._is_passing(result)
        self.cut += result.was_cut
        self.warned += bool(result.warnings)


def _ours(added: bytes) -> RowResult | None:
    """What the end of a line says, if it is what we add to a row."""
    if added.startswith((b'"generated_text"', b'"error"', b'"response"')):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            return result_of(json.loads(b"{" + added))
    return None


@contextmanager
def open_results(job: BatchJob) -> Iterator[Results]:
    path = job.target
    lock = Path(f"{path.resolve()}.lock")
    try:
        with FileLock(lock, timeout=0), path.open("a+b") as file:
            try:
                with closing(Results(file, job)) as results:
                    yield results
            finally:
                with suppress(OSError):  # Windows removes it on release instead
                    lock.unlink()
    except Timeout as error:
        raise DatasetError(f"another run is writing to {path}") from error
    except OSError as error:
        raise DatasetError(f"cannot write {path}: {error.strerror or error}") from error
