"""One run of `tokenmill batch`: it reads rows, generates, and writes results in input order."""

import asyncio
import json
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..api import AsyncLLM
from ..errors import DatasetError, TokenmillError
from ..service.defaults import checked_layer
from ..service.outputs import ChatParts
from ..service.parameters import Parameters
from ..service.window import Window, rows_at_once
from ..settings import Settings
from .readers import read_rows
from .results import Results, open_results
from .rows import Row, no_column, prompt_column

logger = logging.getLogger(__name__)

ROWS_TO_COLUMN = 100  # one of the first rows must have the prompt's column


async def run_batch(
    settings: Settings, source: Path, target: Path, column: str | None, parameters: str
) -> int:
    """Run a dataset, and return how many rows failed, in this run or those that it continues."""
    try:
        chosen = Parameters.model_validate(checked_layer(json.loads(parameters), "--parameters"))
    except ValueError as error:
        raise DatasetError(f"--parameters is not valid JSON: {error}") from error
    if source.resolve() == target.resolve():
        raise DatasetError("IN and OUT are the same file")
    total = _survey(source, column)
    with open_results(target) as results:
        rows = results.remaining(read_rows(source, column))
        if results.rows:
            logger.info("%s already has %d of %d rows", target, results.rows, total)
        if results.rows < total:
            queue = {"max_memory_queue": rows_at_once(settings)}
            async with AsyncLLM(settings.model_copy(update=queue)) as llm:
                await _run(llm, column, chosen, rows, results, total)
    if results.failures:
        logger.error("%d of %d rows failed; see `error` in %s", results.failures, total, target)
    return results.failures


def _survey(source: Path, column: str | None) -> int:
    """Count the rows, and find what is wrong with the whole file before the model is loaded."""
    rows = read_rows(source, column)
    first = list(islice(rows, ROWS_TO_COLUMN))
    readable = [row.fields for row in first if not row.error]
    if not first:
        raise DatasetError(f"{source} has no rows")
    if readable and not any(prompt_column(fields, column) for fields in readable):
        raise DatasetError(f"{source}: {no_column(readable[0], column)}")
    return sum(1 for _ in chain(first, rows))


def _prompt(row: Row, column: str) -> Any:
    value = row.fields[column]
    if isinstance(value, str) and value.lstrip().startswith("[") and '"role"' in value:
        with suppress(ValueError, RecursionError):  # a conversation in a table's cell
            return json.loads(value)
    return value


async def _run(
    llm: AsyncLLM,
    column: str | None,
    parameters: Parameters,
    rows: Iterator[Row],
    results: Results,
    total: int,
) -> None:
    generate = await llm.row_runner(parameters)

    async def result(row: Row) -> tuple[Row, dict[str, Any]]:
        """The row, and what is added to it."""
        if row.error or not (name := prompt_column(row.fields, column)):
            return row, {"error": row.error or no_column(row.fields, column), "line": row.line}
        reply = await generate(_prompt(row, name))
        if isinstance(reply, TokenmillError):
            return row, {"error": str(reply), "line": row.line}
        added = reply.model_dump()
        # Datasets often have columns of these names, which must stay.
        parts = {name: added.pop(name) for name in ChatParts.model_fields if name in added}
        return row, added | {"details": added.get("details", {}) | parts} if parts else added

    began, before = time.monotonic(), results.rows
    with (
        tqdm(total=total, initial=before, unit="row") as progress,
        Window[asyncio.Task[Any]](llm.settings) as window,
    ):
        pushed = (due for row in rows for due in window.push(asyncio.create_task(result(row))))
        for task in chain(pushed, window.rest()):
            results.add(*await task)
            progress.update()
    seconds = time.monotonic() - began
    rate = llm.metrics.generated_tokens / seconds
    logger.info("%d rows in %.2f s, %.1f tokens a second", results.rows - before, seconds, rate)
