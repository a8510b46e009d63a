"""One run of `tokenmill batch`: it reads rows, generates, and writes results in input order."""

import asyncio
import json
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from tqdm import tqdm

from ..api import AsyncLLM
from ..errors import DatasetError, InvalidRequestError
from ..service.defaults import checked_layer
from ..service.parameters import Parameters
from ..service.window import Window, rows_at_once
from ..settings import Settings
from ..text.chat import Conversation, Message
from .export import check_export, export
from .job import BatchJob
from .layouts import is_openai_request, prompt_of
from .readers import open_dataset
from .results import Results, open_results
from .resuming import as_begun, check_unchanged, earlier_defaults, keep_record, read_record, recipe
from .rows import ROWS_TO_COLUMN, Row
from .runner import RowRunner

logger = logging.getLogger(__name__)


async def run_batch(settings: Settings, job: BatchJob) -> int:
    """Run a dataset, and return how many rows failed, in this run or those that it continues."""
    parameters = _checked(job)
    job = as_begun(job, record := read_record(job))
    total, made_with = _survey(job), recipe(settings, job, parameters)
    with open_results(job) as results, open_dataset(job) as dataset:
        rows = results.remaining(iter(dataset.rows))
        check_unchanged(job, record or {}, made_with)
        if results.rows:
            logger.info("%s already has %d of %d rows", job.target, results.rows, total)
        if results.retries:
            logger.info("Trying %d failed rows again", len(results.retries))
        if results.rows < total or results.retries:
            _warn_of_origin(job, record)
            changed: dict[str, Any] = {"max_memory_queue": rows_at_once(settings)}
            if job.earlier:
                changed["generation_defaults"] = earlier_defaults(settings)
            async with AsyncLLM(settings.model_copy(update=changed)) as llm:
                await llm.check(parameters)
                made_with["the model's commit"] = llm.info.model_sha
                check_unchanged(job, record or {}, made_with)
                keep_record(job, made_with)
                runner = RowRunner(llm, await _within_limits(llm, job), parameters)
                await _run(llm, runner, rows, results, total)
        results.close()
        if job.export:
            export(job.target, job.export)
            logger.info("Exported %d rows to %s", total, job.export)
    _report(job, results)
    return results.failures


async def _within_limits(llm: AsyncLLM, job: BatchJob) -> BatchJob:
    """The job, with `--raw` if the chat template alone is longer than a prompt may be."""
    if job.raw or job.earlier or not llm.info.features.chat:
        return job
    with suppress(InvalidRequestError):  # each row will say what the template wants
        _, tokens = await llm.tokenize(Conversation([Message("user", "a")]))
        if len(tokens) > (most := llm.info.max_input_tokens):
            logger.warning("No chat fits in %d tokens, so text is completed as with --raw", most)
            return replace(job, raw=True)
    return job


def _warn_of_origin(job: BatchJob, record: dict[str, Any] | None) -> None:
    if record == {}:
        logger.warning("%s has no record of its model and parameters to compare", job.target)
    if job.earlier:
        logger.warning(
            "%s is continued as the earlier release that began it would: text without the chat "
            "template, conversations as they stand, cells as they are stored, translations whole. "
            "For today's defaults, choose another output file%s",
            job.target,
            "" if record else ", or give --resume-anyway",
        )


def _checked(job: BatchJob) -> Parameters:
    """The parameters, once nothing is wrong with the arguments themselves."""
    if job.source.resolve() == job.target.resolve():
        raise DatasetError("IN and OUT are the same file")
    if job.template is not None and not job.asked_columns:
        raise DatasetError("--template must name a field, as in 'Translate: {English}'")
    check_export(job)
    try:
        return Parameters.model_validate(checked_layer(json.loads(job.parameters), "--parameters"))
    except ValueError as error:
        raise DatasetError(f"--parameters is not valid JSON: {error}") from error


def _survey(job: BatchJob) -> int:
    """Count the rows, and find what is wrong with the whole file before the model is loaded."""
    with open_dataset(job) as dataset:
        rows = iter(dataset.rows)
        if not (first := list(islice(rows, ROWS_TO_COLUMN))):
            raise DatasetError(f"{job.source} has no rows")
        origins, faults = dict[str, None](), []
        for row in (row for row in first if not row.error):
            try:
                requested = is_openai_request(row, job)
                origins["OpenAI's requests" if requested else prompt_of(row, job).origin] = None
            except InvalidRequestError as error:
                faults.append(str(error))
        if faults and not origins:
            raise DatasetError(
                ". ".join(filter(None, (f"{job.source}: {faults[0]}", dataset.advice)))
            )
        decisions = [*dataset.decisions, *(f"prompts from {each}" for each in islice(origins, 3))]
        logger.info("Reading %s with %s", job.source, ", ".join(decisions) or "no readable row")
        return sum(1 for _ in chain(first, rows))


async def _run(
    llm: AsyncLLM, runner: RowRunner, rows: Iterator[Row], results: Results, total: int
) -> None:
    began, before = time.monotonic(), results.rows - len(results.retries)
    with (
        tqdm(total=total, initial=before, unit="row") as progress,
        Window[asyncio.Task[Any]](llm.settings) as window,
    ):
        pushed = (due for row in rows for due in window.push(asyncio.create_task(runner.run(row))))
        for task in chain(pushed, window.rest()):
            results.add(*await task)
            progress.update()
    seconds = time.monotonic() - began
    rate = llm.metrics.generated_tokens / seconds
    logger.info("%d rows in %.2f s, %.1f tokens a second", results.rows - before, seconds, rate)


def _report(job: BatchJob, results: Results) -> None:
    for count, level, what in (
        (results.cut, logging.WARNING, "were cut at their token limit; see `finish_reason`"),
        (results.warned, logging.WARNING, "have warnings; see `warnings`"),
        (results.failures, logging.ERROR, "failed; see `error`"),
    ):
        if count:
            logger.log(level, "%d of %d rows %s in %s", count, results.rows, what, job.target)
    if results.passing:
        logger.info("%d of them may pass: the same command tries them again", results.passing)
    elif results.failures:
        logger.info("--retry-failed runs them again")
