"""Runs one row through the model, and gives what its result adds to it."""

import asyncio
import uuid
from dataclasses import replace
from typing import Any

from ..api import AsyncLLM
from ..api.arguments import call_from
from ..errors import ROW_ERRORS, InvalidRequestError, NotFoundError, TokenmillError
from ..openai.calls import adapter_named, chat_call, completion_call, field_names
from ..openai.replies import CompletionWriter
from ..openai.schema import ChatBody, CompletionBody
from ..service.calls import Call, Reply
from ..service.defaults import overridden
from ..service.outputs import ChatParts
from ..service.parameters import Parameters
from ..service.replies import ReplyWriter
from ..service.updates import Updates
from ..service.window import rows_at_once
from ..validation import check_json, validated
from .job import BatchJob
from .layouts import RowPrompt, is_openai_request, prompt_of, row_parameters
from .results import PASSING
from .resuming import EARLIER_SAMPLING
from .rows import Row

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MARKED_START = 32  # characters, within which a chat template writes its first marker
_TEMPLATED = (
    "The text starts with a chat template's markers, and was sent as a user's turn; give --raw to "
    "complete it as it is."
)


class RowRunner:
    """One run's way to the model. A row's fault is its result, and any other is raised."""

    def __init__(self, llm: AsyncLLM, job: BatchJob, parameters: Parameters) -> None:
        self._llm, self._job, self._parameters, self._info = llm, job, parameters, llm.info
        self._places = asyncio.Semaphore(rows_at_once(llm.settings))

    async def run(self, row: Row) -> tuple[Row, dict[str, Any]]:
        async with self._places:
            if is_openai_request(row, self._job):
                return row, await self._openai(row)
            try:
                return row, await self._plain(row)
            except ROW_ERRORS as error:
                passing = {"details": {"error_type": error.kind}} if error.kind in PASSING else {}
                return row, {"error": str(error), "line": row.line} | passing

    async def _plain(self, row: Row) -> dict[str, Any]:
        if row.error:
            raise InvalidRequestError(row.error)
        own = validated(Parameters, check_json(row_parameters(row, self._job)))
        parameters = self._over_the_flags(own)
        prompt = self._prompt(row, parameters)
        if parameters.in_parts and prompt.prefix is None:
            raise InvalidRequestError(
                "with `split`, --template must be some text and then one field"
            )
        if prompt.prefix:
            prefix = check_json((parameters.prefix or "") + prompt.prefix)
            parameters = parameters.model_copy(update={"prefix": prefix})
        call, several = call_from(prompt.inputs, parameters)
        if several:
            raise InvalidRequestError("a row must be one prompt, not a list of prompts")
        updates, (reply,) = await self._replies(call)
        added = ReplyWriter(updates).generations([reply])[0].model_dump(exclude={"warnings"})
        # These go under `details`, since datasets often have columns of their names.
        notes = {name: added.pop(name) for name in ChatParts.model_fields if name in added}
        if reply.answers[0].finish_reason == "length":
            notes["finish_reason"] = "length"
        if warnings := list(filter(None, (prompt.warning, *reply.warnings))):
            notes["warnings"] = warnings
        return added | {"details": added.get("details", {}) | notes} if notes else added

    def _prompt(self, row: Row, parameters: Parameters) -> RowPrompt:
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

    async def _openai(self, row: Row) -> dict[str, Any]:
        """A line of OpenAI's batch output."""
        body: ChatBody | CompletionBody | None = None
        try:
            body = self._body(row)
            status, content, failure = 200, await self._completion(body), None
        except (*ROW_ERRORS, NotFoundError) as error:
            names = field_names(body) if body else {}
            failure = {"code": error.kind, "message": error.message(names), "line": row.line}
            status = 400 if isinstance(error, InvalidRequestError | NotFoundError) else 500
            content = {"error": _openai_error(error, names, status)}
        response = {"status_code": status, "request_id": uuid.uuid4().hex, "body": content}
        return {"response": response, "id": f"batch_req_{uuid.uuid4().hex}", "error": failure}

    def _body(self, row: Row) -> ChatBody | CompletionBody:
        url, given = row.fields.get("url") or CHAT, check_json(row.fields["body"])
        if url not in (CHAT, COMPLETIONS):
            raise InvalidRequestError(f"`url` must be {CHAT} or {COMPLETIONS}, got {url!r:.80}")
        if given.get("stream"):
            raise InvalidRequestError.about("{stream} is not supported in a batch")
        return validated(ChatBody, given) if url == CHAT else validated(CompletionBody, given)

    async def _completion(self, body: ChatBody | CompletionBody) -> dict[str, Any]:
        # Such files name OpenAI's models, so the name counts only where it could be an adapter's.
        llm = self._llm
        adapter = adapter_named(body.model, llm) if self._info.adapters else None
        call = (
            chat_call(body, adapter)
            if isinstance(body, ChatBody)
            else completion_call(body, adapter)
        )
        parameters = self._over_the_flags(call.parameters)
        if self._job.earlier:
            stated = llm.settings.generation_defaults | parameters.given()
            unstated = {name: v for name, v in EARLIER_SAMPLING.items() if name not in stated}
            parameters = parameters.model_copy(update=unstated)
        call = replace(call, parameters=parameters)
        _, replies = await self._replies(call)
        served = adapter or llm.model.served_names[0]
        whole = CompletionWriter(body, call, served, llm.model.tokenizer).whole(replies)
        return whole.model_dump(mode="json")

    def _over_the_flags(self, own: Parameters) -> Parameters:
        return Parameters.model_construct(**overridden(self._parameters.given(), own.given()))

    async def _replies(self, call: Call) -> tuple[Updates, list[Reply]]:
        async with self._llm.submit(call) as updates:
            return updates, await updates.replies()


def _openai_error(error: TokenmillError, names: dict[str, str], status: int) -> dict[str, Any]:
    return {
        "message": error.message(names),
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": error.field and names.get(error.field, error.field),
        "code": error.kind,
    }
