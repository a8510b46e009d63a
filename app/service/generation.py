"""Generation: the steps that take one call through the engine."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from ..contracts import Event, Failed, Finished, Progress
from ..grammar import Grammars
from ..telemetry.latency import CallRecord, LatencyStreamer
from ..telemetry.metrics import Metrics
from ..text.transcript import Piece
from ..workers import LARGE_REPLY, LONG_TEXT, Workers
from .bridge import Bridge, safe_to_show
from .calls import Call, Prompt
from .documents import Document, Joiner, for_part, in_parts, split_documents
from .hooks import Hook, OpenHook
from .model import Model
from .parameters import Parameters
from .pictures import PictureEncoder
from .prepare.prompts import EncodedPrompt, characters, encode
from .prepare.requests import build_request, check_reply_size, within_reply_limit
from .prepare.resolve import Resolved, resolve
from .prepare.rules import TextRules
from .processor import OutputProcessor, check_conformance
from .replies import Update, Updates


@dataclass(frozen=True, slots=True)
class Generator:
    """The runner of calls on one loaded model."""

    model: Model
    bridge: Bridge
    workers: Workers
    grammars: Grammars
    metrics: Metrics
    pictures: PictureEncoder
    open_hook: OpenHook | None = None

    async def run(self, updates: Updates) -> None:
        """Resolve, encode and submit a call, then pass on what the engine says."""
        model, call = self.model, updates.call
        resolved = await self._resolve(call)
        if any(in_parts(model, call, resolved, prompt) for prompt in call.prompts):
            heavy = sum(map(characters, call.prompts)) > LONG_TEXT or bool(resolved.merged.split)
            split = partial(split_documents, model, call, resolved)
            if any(documents := await self.workers.run(call.owner, split, heavy)):
                return await self._run_documents(updates, resolved, documents)
        await self._run_prompts(updates, resolved)

    async def check(self, parameters: Parameters) -> None:
        """Raise if no prompt could run with these parameters."""
        resolved = await self._resolve(call := Call([[0]], parameters))
        await self._rules(call, resolved, [EncodedPrompt([0])])

    async def _run_prompts(self, updates: Updates, resolved: Resolved) -> None:
        call = updates.call
        async with self._hook(call, resolved) as hook:
            prompts = await self._encode(call, resolved, hook)
            most, context = self.model.settings.max_reply_tokens, self.model.backend.limits.context
            resolved = within_reply_limit(call, resolved, prompts, most, context)
            rules, resolved = await self._rules(call, resolved, prompts)
            processors = [
                self._processor(call, self._sized(call, resolved, given, each), each, rules, hook)
                for given, each in zip(call.prompts, prompts, strict=True)
            ]
            for processor, prompt in zip(processors, prompts, strict=True):
                await self._show_pictures(processor, prompt)
            call.record.jobs += [processor.record for processor in processors]
            with self.bridge.running(partial(_pass_on, updates, processors)) as (inbox, submit):
                submit(dict(enumerate(processors)))
                updates.accept()
                unfinished = len(processors)
                while unfinished:
                    place, events = await inbox.get()
                    update = await self._update(place, processors[place], events, hook)
                    unfinished -= update.reply is not None
                    if update.pieces or update.reply or update.prefill:
                        updates.put(update)

    async def _run_documents(
        self, updates: Updates, resolved: Resolved, documents: Sequence[Document | None]
    ) -> None:
        """Run the parts in order, enough at once to fill the engine, and join their replies."""
        model, whole = self.model, updates.call
        jobs = [
            (place, number, part)
            for place, document in enumerate(documents)
            for number, part in enumerate(document.prompts if document else [whole.prompts[place]])
        ]
        call = replace(whole, prompts=[part for *_, part in jobs[:1]], stream=False)
        first = await self._encode(call, resolved, Hook())
        rules, resolved = await self._rules(call, resolved, first)
        joiners = {n: Joiner(whole, resolved, n, each) for n, each in enumerate(documents) if each}
        whole.record.jobs += [joiner.record for joiner in joiners.values()]
        waiting, running, size = deque(enumerate(jobs)), dict[int, OutputProcessor](), 0
        rows = min(2 * model.backend.limits.rows, model.settings.max_request_rows)
        async with self._hook(call, resolved) as hook:
            with self.bridge.running() as (inbox, submit):
                while waiting or running:
                    while waiting and len(running) < max(1, rows // resolved.width):
                        job, (place, _, part) = waiting.popleft()
                        # A part's latencies count from now, not from the call's arrival.
                        one = replace(call, prompts=[part], record=CallRecord())
                        (prompt,) = await self._encode(one, resolved, hook)
                        await rules.cover([prompt])
                        own = self._sized(whole, resolved, whole.prompts[place], prompt)
                        running[job] = self._processor(
                            one if place in joiners else whole, own, prompt, rules, hook
                        )
                        await self._show_pictures(running[job], prompt)
                        if place not in joiners:
                            whole.record.jobs.append(running[job].record)
                        submit({job: running[job]})
                        updates.accept()
                        await asyncio.sleep(0)  # other calls go on meanwhile
                    job, events = await inbox.get()
                    update = await self._update(job, running[job], events, hook)
                    place, number, _ = jobs[job]
                    if update.reply:
                        del running[job]
                        size += update.reply.size
                        check_reply_size(size, model.settings.max_reply_tokens)
                    if place not in joiners:
                        updates.put(replace(update, prompt=place))
                    elif update.reply:
                        for joined in joiners[place].add(number, update.reply):
                            updates.put(joined)
        updates.accept()
        for place, document in enumerate(documents):
            if document and not document.spans:
                updates.put(joiners[place].copied())

    async def _show_pictures(self, processor: OutputProcessor, prompt: EncodedPrompt) -> None:
        """This takes long, so it comes after all else that could refuse the call."""
        if prompt.pictures:
            request = processor.request
            spans = await self.pictures.spans(prompt.pictures, request.owner, request.variant)
            processor.request = replace(request, pictures=spans)

    def _sized(
        self, call: Call, resolved: Resolved, given: Prompt, prompt: EncodedPrompt
    ) -> Resolved:
        """The parameters for `prompt`, which is `given` or a part of it."""
        grows = in_parts(self.model, call, resolved, given)
        return for_part(self.model, resolved, len(prompt)) if grows else resolved

    def _hook(self, call: Call, resolved: Resolved) -> AbstractAsyncContextManager[Hook]:
        return self.open_hook(call, resolved) if self.open_hook else nullcontext(Hook())

    async def _resolve(self, call: Call) -> Resolved:
        own = {**self.model.operator_defaults, **call.parameters.given()}
        heavy = (
            "grammar" in own or "tools" in own or 16 * len(own.get("mask_tokens", ())) > LONG_TEXT
        )
        return await self.workers.run(call.owner, partial(resolve, self.model, call), heavy)

    async def _encode(self, call: Call, resolved: Resolved, hook: Hook) -> list[EncodedPrompt]:
        chat = resolved.prompt.chat
        heavy = sum(map(characters, call.prompts)) > LONG_TEXT or bool(chat.variables or chat.tools)
        prompts = []
        for prompt in call.prompts:  # one at a time, so that other calls get a thread between them
            encoding = partial(encode, self.model, prompt, resolved.prompt)
            encoded = await self.workers.run(call.owner, encoding, heavy)
            prompts.append(await hook.prepare(prompt, encoded))
        return prompts

    async def _rules(
        self, call: Call, resolved: Resolved, prompts: Sequence[EncodedPrompt]
    ) -> tuple[TextRules, Resolved]:
        """The rules on the call's text, and its parameters with the warnings that those add."""
        rules = TextRules(self.grammars, self.model, call.owner, resolved)
        notes = await rules.compile(prompts)
        warnings = [*resolved.warnings, *notes]
        return rules, replace(resolved, warnings=warnings, unenforced=bool(notes))

    def _processor(
        self, call: Call, resolved: Resolved, prompt: EncodedPrompt, rules: TextRules, hook: Hook
    ) -> OutputProcessor:
        request = build_request(self.model, resolved, prompt, rules.start(prompt))
        hidden, arrived = hook.needs_hidden_states, call.record.arrived
        request = replace(request, keep_hidden=hidden, owner=call.owner, arrived=arrived)
        # An output may repeat what a memory recalled, which must not outlast its erasure.
        if self.model.caches_prefixes and resolved.merged.memory_id is None:
            request = replace(request, keep_output=True)
        latency = LatencyStreamer(arrived, self.metrics.observe_token)
        return OutputProcessor(self.model, call, resolved, prompt, request, latency)

    async def _update(
        self, place: int, processor: OutputProcessor, events: Sequence[Event], hook: Hook
    ) -> Update:
        last, request = events[-1], processor.request
        if isinstance(last, Failed):
            raise safe_to_show(last.error)
        prefill: Sequence[Piece] = ()
        if processor.owes_prefill and isinstance(first := events[0], Progress):
            prefill = await self.workers.run(request.owner, partial(processor.prefill, first))
        pieces = processor.pieces(events)
        if not isinstance(last, Finished):
            return Update(place, pieces, None, prefill)
        tokens = len(last.prompt_tokens) + sum(len(each.tokens) for each in last.completions)
        heavy = tokens * (1 + request.top_n_tokens) > LARGE_REPLY
        reply = await self.workers.run(request.owner, partial(processor.reply, last), heavy)
        if (resolved := processor.resolved).unenforced:
            check = partial(check_conformance, resolved.merged, reply.answers[: resolved.returned])
            await self.workers.run(request.owner, check)
        reply = await hook.finish(place, request, last.completions[0], reply)
        return Update(place, pieces, reply, prefill)


def _pass_on(
    updates: Updates, processors: Sequence[OutputProcessor], place: int, events: Sequence[Event]
) -> bool:
    """Stream a job's news at once, unless it or any news before it needs work that is awaited."""
    processor = processors[place]
    if not isinstance(events[-1], Progress) or processor.request.prompt_logprobs:
        return False
    if pieces := processor.pieces(events):
        updates.put(Update(place, pieces, None))
    return True
