"""The running of documents: their sentences in order, enough at once to fill the engine."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from ...contracts import Request
from ...errors import ContextLengthError
from ...grammar import Both
from ...telemetry.latency import CallRecord
from ...translation.sentence import Sentence
from ...workers import LONG_TEXT
from ..calls import Call, Prompt
from ..hooks import Hook
from ..prepare.prompts import EncodedPrompt
from ..prepare.requests import check_reply_size
from ..prepare.resolve import Resolved
from ..prepare.rules import TextRules
from ..processor import OutputProcessor
from ..replies import Reply, Update, Updates
from ..steps import Steps
from .joiner import Joiner, PartOutput
from .splitter import Document, for_prompt
from .translator import Translator

# The bias for the start of a missing stand-in. A model that only may not end rambles on without it.
NUDGE = 3.0

_Work = Callable[[], Awaitable[object]]


class PartRunner:
    """The runner of one call that has documents."""

    def __init__(
        self, steps: Steps, updates: Updates, resolved: Resolved, rules: TextRules, hook: Hook
    ) -> None:
        self._steps, self._model, self._updates = steps, steps.model, updates
        self._call, self._resolved, self._rules, self._hook = updates.call, resolved, rules, hook
        self._size = 0  # of the reply so far, in tokens

    async def run(self, documents: Sequence[Document | None]) -> None:
        model, call, resolved = self._model, self._call, self._resolved
        joiners = {n: Joiner(call, resolved, n, each) for n, each in enumerate(documents) if each}
        call.record.jobs += [joiner.record for joiner in joiners.values()]

        def work() -> Iterator[_Work]:
            for place, document in enumerate(documents):
                if not document:
                    yield partial(self._whole, place)
                    continue
                for number, part in enumerate(document.parts):
                    for index in range(len(part.cut.sentences)):
                        yield partial(self._sentence, document, joiners[place], number, index)

        rows = min(2 * model.backend.limits.rows, model.settings.max_request_rows)
        await _in_lanes(work(), max(1, rows // resolved.width))
        self._updates.accept()
        for place, document in enumerate(documents):
            if document and not document.parts:
                self._updates.put(joiners[place].copied())

    async def _whole(self, place: int) -> None:
        given = self._call.prompts[place]
        processor = await self._processor(self._call, given, given)
        self._call.record.jobs.append(processor.record)
        await self._reply(processor, place, self._updates.put)

    async def _sentence(self, document: Document, joiner: Joiner, number: int, index: int) -> None:
        part, generate = document.parts[number], partial(self._generate, document)
        sentence = part.cut.sentences[index]
        if part.write:
            reply = await Translator(generate, partial(self._score, document)).translate(sentence)
        else:
            reply = await generate(sentence.text, None)
        if replies := joiner.gather(number, index, reply):
            write, heavy = partial(PartOutput.of, part, replies), part.end - part.start > LONG_TEXT
            output = await self._steps.workers.run(self._call.owner, write, heavy)
            for update in joiner.add(number, output):
                self._updates.put(update)

    async def _generate(self, document: Document, text: str, required: Sentence | None) -> Reply:
        # A part's latencies count from now, not from the call's arrival.
        call = replace(self._call, stream=False, record=CallRecord())
        processor = await self._processor(call, document.prompt, document.framed(text))
        if required:
            processor.request = await self._requiring(processor.request, required)
        return await self._reply(processor, 0, lambda _: None)

    async def _requiring(self, request: Request, sentence: Sentence) -> Request:
        """The request, with an output that cannot end before it has every stand-in."""
        rule = await self._steps.grammars.required(
            request.owner, sentence.stand_ins, sentence.ordered, request.end_tokens
        )
        bias = dict.fromkeys(chain(*rule.openers.values()), NUDGE)
        bias |= request.constraints.logit_bias
        return replace(
            request,
            grammar=Both(rule.start(), request.grammar) if request.grammar else rule.start(),
            constraints=replace(request.constraints, logit_bias=bias),
        )

    async def _score(
        self, document: Document, texts: Sequence[str], output: Sequence[int]
    ) -> list[list[float]] | None:
        limits, start = self._model.backend.limits, self._resolved.decoder_start
        if not limits.prompt_logprobs:
            return None
        try:
            prompts = await self._encoded([document.framed(text) for text in texts])
        except ContextLengthError:  # a text with a hole may be a little longer than without
            return None
        requests = [
            Request(
                [*(prompt.ids if start is None else [start]), *output],
                max_new_tokens=1,
                source=() if start is None else prompt.ids,
                prompt_logprobs=True,
                owner=self._call.owner,
                variant=self._resolved.merged.adapter_id,
            )
            for prompt in prompts
        ]
        if any(each.prompt_length >= limits.context for each in requests):
            return None
        ends = await self._steps.bridge.run(requests, call=self)
        scored = ([token for _, token in sorted(end.prompt_tokens.items())] for end in ends)
        return [[token.logprob or 0.0 for token in tokens[-len(output) :]] for tokens in scored]

    async def _encoded(self, prompts: Sequence[Prompt]) -> list[EncodedPrompt]:
        call = replace(self._call, prompts=prompts)
        return await self._steps.encode(call, self._resolved, self._hook)

    async def _processor(self, call: Call, given: Prompt, prompt: Prompt) -> OutputProcessor:
        """The one for `prompt`, which is `given` or a part of it."""
        (encoded,) = await self._encoded([prompt])
        await self._rules.cover([encoded])
        own = for_prompt(self._model, call, self._resolved, given, len(encoded))
        processor = self._steps.processor(call, own, encoded, self._rules, self._hook)
        await self._steps.show_pictures(processor, encoded)
        return processor

    async def _reply(
        self, processor: OutputProcessor, place: int, tell: Callable[[Update], None]
    ) -> Reply:
        with self._steps.bridge.running(call=self) as (inbox, submit):
            submit({place: processor})
            self._updates.accept()
            while True:
                _, events = await inbox.get()
                update = await self._steps.update(place, processor, events, self._hook)
                self._size += update.reply.size if update.reply else 0
                check_reply_size(self._size, self._model.settings.max_reply_tokens)
                tell(update)
                if update.reply:
                    return update.reply


async def _in_lanes(work: Iterator[_Work], most: int) -> None:
    """Do all the work in its order, `most` pieces at a time. The first failure ends the rest."""

    async def lane(first: _Work) -> None:
        for piece in chain([first], work):
            await piece()

    lanes: list[asyncio.Task[None]] = []
    try:
        while len(lanes) < most and (first := next(work, None)):
            lanes.append(asyncio.create_task(lane(first)))
            await asyncio.sleep(0)  # other calls go on meanwhile
            if lanes[-1].done():  # it was refused, which must be said before another is accepted
                break
        await asyncio.gather(*lanes)
    finally:
        for each in lanes:
            each.cancel()
        await asyncio.gather(*lanes, return_exceptions=True)
