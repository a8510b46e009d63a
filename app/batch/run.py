"""Keeps the engine full with a window of rows, and writes their results in input order."""

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tqdm import tqdm

from ..errors import DatasetError, DeadlineError, GenerationError, InvalidRequestError
from ..routes.generate import opening
from ..routes.generate_replies import generation
from ..routes.generate_schema import GenerateBody
from ..routes.inputs import to_prompts
from ..service.calls import Call
from ..service.defaults import checked_layer
from ..service.facade import Service
from ..service.parameters import Parameters, describe
from ..settings import Settings
from .readers import read_rows
from .results import Results, open_results
from .rows import Row, no_column, prompt_column

logger = logging.getLogger(__name__)

ROWS_TO_COLUMN = 100  # one of the first rows must have the prompt's column
AT_ONCE = 32  # more would not be faster, and would leave more to repeat after an interruption
WINDOW = 8 * AT_ONCE  # so that one long reply does not leave the engine idle


async def run_batch(
    settings: Settings, source: Path, target: Path, column: str | None, parameters: str
) -> int:
    """Returns how many rows failed, in this run or the ones that it continues."""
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
            at_once = min(settings.max_concurrent_requests, settings.max_batch_size or AT_ONCE)
            service = Service(settings.model_copy(update={"max_memory_queue": at_once}))
            try:
                await service.start()
                service.check(chosen)
                await _run(_Runner(service, column, chosen, at_once), rows, results, total)
            finally:
                await service.stop()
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


class _Runner:
    def __init__(
        self, service: Service, column: str | None, parameters: Parameters, at_once: int
    ) -> None:
        self._service, self._column, self._parameters = service, column, parameters
        self._places = asyncio.Semaphore(at_once)
        self.tokens = 0

    async def result(self, row: Row) -> dict[str, Any]:
        """What is added to the row. A broken engine or store is no fault of a row's, and raises."""
        try:
            return await self._generated(row)
        except (InvalidRequestError, GenerationError, DeadlineError) as error:
            return {"error": str(error), "line": row.line}
        except ValidationError as error:
            return {"error": describe(error.errors()), "line": row.line}

    async def _generated(self, row: Row) -> dict[str, Any]:
        if row.error or not (name := prompt_column(row.fields, self._column)):
            raise InvalidRequestError(row.error or no_column(row.fields, self._column))
        value = row.fields[name]
        if isinstance(value, str) and value.lstrip().startswith("[") and '"role"' in value:
            with suppress(ValueError, RecursionError):  # a conversation in a table's cell
                value = json.loads(value)
        prompts, several = to_prompts(GenerateBody(inputs=value).inputs)
        if several:
            raise InvalidRequestError(f"`{name}` must hold one prompt, not a list of prompts")
        async with self._places:
            (reply,) = await self._service.generate(Call(prompts, self._parameters))
        self.tokens += len(reply.answers[0].pieces)
        return generation(reply, opening(prompts[0], reply)).model_dump()


async def _run(runner: _Runner, rows: Iterator[Row], results: Results, total: int) -> None:
    window: deque[tuple[Row, asyncio.Task[dict[str, Any]]]] = deque()
    began, before = time.monotonic(), results.rows
    with tqdm(total=total, initial=before, unit="row") as progress:
        try:
            while True:
                for row in islice(rows, WINDOW - len(window)):
                    window.append((row, asyncio.create_task(runner.result(row))))
                if not window:
                    break
                row, task = window.popleft()
                results.add(row, await task)
                progress.update()
        finally:
            for _, task in window:
                task.cancel()
            await asyncio.gather(*(task for _, task in window), return_exceptions=True)
    seconds = time.monotonic() - began
    rate = runner.tokens / seconds
    logger.info("%d rows in %.2f s, %.1f tokens a second", results.rows - before, seconds, rate)
