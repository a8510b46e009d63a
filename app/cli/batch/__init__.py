"""`tokenmill batch`: a dataset through the engine, with no server, and its results in order."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from tqdm import tqdm

from ...chat import Conversation, Message
from ...errors import ROW_ERRORS, DatasetError, InvalidRequestError, NotFoundError
from ...llm import AsyncLLM
from ...llm.arguments import row_call
from ...llm.rows import in_order, rows_ahead, rows_at_once
from ...protocols import PROTOCOLS
from ...protocols.base import Caller, Failure, Operation, Protocol
from ...protocols.openai import OpenAIOperation
from ...service.defaults import overridden
from ...service.outputs import ChatParts
from ...service.parameters import Parameters
from ...service.results import generations
from ...settings import Settings
from ...validation import check_json, validated
from ..flags import parameters_flag
from .export import check_export, export
from .pictures import file_digests, pictures_of, with_pictures
from .prompts import RowPrompt, is_openai_request, no_column, prompt_of, row_parameters
from .readers import open_dataset
from .record import (
    EARLIER_SAMPLING,
    as_begun,
    check_unchanged,
    earlier_defaults,
    keep_record,
    read_record,
    recipe,
)
from .results import DIGESTS, PASSING, Results, open_results
from .rows import MOST_HELD, BatchJob, DatasetRow, first_rows, size_of

logger = logging.getLogger(__name__)

# Those that a line in OpenAI's form can have.
URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
MARKED_START = 32  # characters, within which a chat template writes its first marker
_TEMPLATED = (
    "The text starts with a chat template's markers, and was sent as a user's turn; give --raw to "
    "complete it as it is."
)


async def run_batch(settings: Settings, job: BatchJob) -> int:
    """Run a dataset, and return how many rows failed, in this run or those that it continues."""
    parameters = _checked(job)
    job = as_begun(job, record := read_record(job))
    if job.earlier and job.picture_column:
        raise DatasetError(
            f"--picture-column cannot continue {job.target}, which an earlier release began or "
            "which has no record; choose another output file"
        )
    total, made_with = _survey(job), recipe(settings, job, parameters)
    with open_results(job) as results, open_dataset(job) as dataset:
        rows = results.remaining(iter(dataset.rows))
        check_unchanged(job, record, made_with)
        if results.rows:
            logger.info("%s already has %d of %d rows", job.target, results.rows, total)
        if failed := len(results.retries) - results.changed:
            logger.info("Trying %d failed rows again", failed)
        if results.changed:
            logger.info("Running %d rows again, since their pictures have changed", results.changed)
        if results.gone:
            logger.warning("%d rows keep their answers, but their pictures are gone", results.gone)
        if results.rows < total or results.retries:
            _warn_of_origin(job, record)
            changed: dict[str, Any] = {"max_memory_queue": rows_at_once(settings)}
            changed["stored_responses_mb"] = 0  # no line could know another's id
            if job.earlier:
                changed["generation_defaults"] = earlier_defaults(settings)
            async with AsyncLLM(settings.model_copy(update=changed)) as llm:
                if llm.info.serves("generate"):
                    await llm.check(parameters)
                if job.picture_column:
                    _check_vision(llm)
                made_with["the model's commit"] = llm.info.model_sha
                for each in llm.info.models[1:]:
                    made_with[f"the commit of {each.model_id}"] = each.model_sha
                check_unchanged(job, record, made_with)
                keep_record(job, made_with)
                runner = RowRunner(llm, await _within_limits(llm, job), parameters)
                await _run(llm, runner, rows, results, total)
        results.close()
        if job.export:
            export(job.target, job.export)
            logger.info("Exported %d rows to %s", total, job.export)
    _report(job, results)
    return results.failures


def _check_vision(llm: AsyncLLM) -> None:
    if not llm.info.features.chat:
        raise DatasetError("--picture-column: this model has no chat template, which pictures need")
    if not llm.info.features.pictures:
        raise DatasetError(f"--picture-column: {llm.model.backend.why_blind}")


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
    if job.picture_column and job.raw:
        raise DatasetError("--picture-column needs the chat template, which --raw leaves out")
    check_export(job)
    return Parameters.model_validate(parameters_flag(job.parameters))


def _survey(job: BatchJob) -> int:
    """Count the rows, and find what is wrong with the whole file before the model is loaded."""
    with open_dataset(job) as dataset:
        rows = iter(dataset.rows)
        if not (first := first_rows(rows)):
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
        total, pictured = 0, False
        for row in chain(first, rows):
            total, pictured = total + 1, pictured or bool(job.picture_column_in(row.fields))
        if job.picture_column and not pictured:
            fault = no_column(first[0].fields, job.picture_column, "--picture-column")
            raise DatasetError(f"{job.source}: {fault}")
        return total


async def _run(
    llm: AsyncLLM, runner: "RowRunner", rows: Iterator[DatasetRow], results: Results, total: int
) -> None:
    began, before = time.monotonic(), results.rows - len(results.retries)
    held, freed = 0, asyncio.Event()

    async def paced() -> AsyncIterator[DatasetRow]:
        nonlocal held
        for row in rows:
            held += size_of(row.fields)
            yield row
            while held > MOST_HELD:
                freed.clear()
                await freed.wait()

    with tqdm(total=total, initial=before, unit="row") as progress:
        async with aclosing(in_order(paced(), runner.run, rows_ahead(llm.settings))) as finished:
            async for row, added in finished:
                results.add(row, added)
                progress.update()
                held -= size_of(row.fields)
                freed.set()
    seconds = time.monotonic() - began
    tokens = llm.metrics.generated_tokens
    rate = f", {tokens / seconds:.1f} tokens a second" if tokens else ""
    logger.info("%d rows in %.2f s%s", results.rows - before, seconds, rate)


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
        logger.info("If the cause lay outside those rows, --retry-failed runs them again")


class RowRunner:
    """One run's way to the model. A row's fault is its result, and any other is raised."""

    def __init__(self, llm: AsyncLLM, job: BatchJob, parameters: Parameters) -> None:
        self._llm, self._job, self._parameters, self._info = llm, job, parameters, llm.info
        self._places = asyncio.Semaphore(rows_at_once(llm.settings))

    async def run(self, row: DatasetRow) -> tuple[DatasetRow, dict[str, Any]]:
        async with self._places:
            if is_openai_request(row, self._job):
                return row, await self._openai(row)
            try:
                return row, await self._plain(row)
            except ROW_ERRORS as error:
                passing = {"details": {"error_type": error.kind}} if error.kind in PASSING else {}
                return row, {"error": str(error), "line": row.line} | passing

    async def _plain(self, row: DatasetRow) -> dict[str, Any]:
        if row.error:
            raise InvalidRequestError(row.error)
        own = validated(Parameters, check_json(row_parameters(row, self._job)))
        parameters = self._over_the_flags(own)
        pictures = pictures_of(row, self._job)
        prompt = with_pictures(self._prompt(row, parameters), pictures)
        if prompt.inputs == "" and not self._job.earlier:
            raise InvalidRequestError(f"the prompt from {prompt.origin} is empty")
        # Before the model reads them, so that a file which changes meanwhile counts as changed.
        digests = await asyncio.to_thread(file_digests, pictures) if pictures else []
        if parameters.in_parts and prompt.prefix is None:
            raise InvalidRequestError(
                "with `split`, --template must be some text and then one field"
            )
        if prompt.prefix:
            prefix = check_json((parameters.prefix or "") + prompt.prefix)
            parameters = parameters.model_copy(update={"prefix": prefix})
        (reply,) = await self._llm.replies(call := row_call(prompt.inputs, parameters))
        added = generations(call, [reply])[0].model_dump(exclude={"warnings"})
        # These go under `details`, since datasets often have columns of their names.
        notes = {name: added.pop(name) for name in ChatParts.model_fields if name in added}
        if reply.answers[0].finish_reason == "length":
            notes["finish_reason"] = "length"
        if warnings := list(filter(None, (prompt.warning, *reply.warnings))):
            notes["warnings"] = warnings
        if digests:
            notes[DIGESTS] = digests
        return added | {"details": added.get("details", {}) | notes} if notes else added

    def _prompt(self, row: DatasetRow, parameters: Parameters) -> RowPrompt:
        given = self._info.default_parameters | parameters.given()
        # Only a text that is completed can be repeated in front of its reply.
        chats = self._info.features.chat and not (self._job.raw or given.get("return_full_text"))
        continues = given.get("continue_final_message") or "add_generation_prompt" in given
        prompt = prompt_of(row, self._job, chats, continues)
        if prompt.turn:
            start = ((prompt.prefix or "") + prompt.turn)[:MARKED_START]
            if self._llm.model.tokenizer.escape(start) != start:
                return replace(prompt, warning=_TEMPLATED)
        return prompt

    async def _openai(self, row: DatasetRow) -> dict[str, Any]:
        """A line of OpenAI's batch output."""
        protocol, error_line = None, None
        try:
            protocol = self._protocol(row)
            reply = await protocol.answer(self._llm, Caller())
            status, content = 200, reply.model_dump(mode="json")
        except (*ROW_ERRORS, NotFoundError) as error:
            status = 400 if isinstance(error, InvalidRequestError | NotFoundError) else 500
            failure = Failure.of(error, protocol.field_names if protocol else {})
            content = OpenAIOperation.error(failure).model_dump()
            error_line = {"code": error.kind, "message": failure.message, "line": row.line}
        response = {"status_code": status, "request_id": uuid.uuid4().hex, "body": content}
        return {"response": response, "id": f"batch_req_{uuid.uuid4().hex}", "error": error_line}

    def _protocol(self, row: DatasetRow) -> Operation:
        url, given = row.fields.get("url") or URLS[0], check_json(row.fields["body"])
        if url not in URLS:
            raise InvalidRequestError(f"`url` must be one of {', '.join(URLS)}; got {url!r:.80}")
        if given.get("stream"):
            raise InvalidRequestError.about("{stream} is not supported in a batch")
        if not self._info.serves((kind := PROTOCOLS[url]).task):
            advice = "--embedding-model-id" if kind.task == "embed" else "a language model"
            raise InvalidRequestError(f"no model serves {url}; give {advice}, and --retry-failed")
        body = validated(kind.body_type, given)
        # Such files name OpenAI's models, so the name counts only where it could be an adapter's.
        unnamed = {} if self._info.adapters and kind.task == "generate" else {"model": None}
        protocol = kind(body.model_copy(update=unnamed), self._llm, Caller())
        if not isinstance(protocol, Protocol):
            return protocol
        parameters = self._over_the_flags(protocol.call.parameters)
        if self._job.earlier:
            stated = self._llm.settings.generation_defaults | parameters.given()
            unstated = {name: v for name, v in EARLIER_SAMPLING.items() if name not in stated}
            parameters = parameters.model_copy(update=unstated)
        protocol.call.parameters = parameters
        return protocol

    def _over_the_flags(self, own: Parameters) -> Parameters:
        return Parameters.model_construct(**overridden(self._parameters.given(), own.given()))
