"""Generation: the steps that take one call through the engine."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from ..contracts import Event, Failed, Finished, Progress
from ..telemetry.latency import CallRecord, LatencyStreamer
from ..telemetry.metrics import Metrics
from ..text.transcript import Piece
from .bridge import Bridge, safe_to_show
from .calls import Call, Update
from .documents import for_part, split_documents
from .grammars import Grammars, TextRules
from .hooks import Hook, OpenHook
from .joiner import Joiner
from .model import Model
from .parameters import Parameters
from .processor import OutputProcessor
from .prompts import EncodedPrompt, characters, encode
from .requests import build_request
from .resolve import Resolved, resolve
from .sizes import within_reply_limit
from .updates import Updates
from .workers import LARGE_REPLY, LONG_TEXT, Workers


@dataclass(frozen=True, slots=True)
class Generator:
    """The runner of calls on one loaded model."""

    model: Model
    bridge: Bridge
    workers: Workers
    grammars: Grammars
    metrics: Metrics
    open_hook: OpenHook | None = None

    async def run(self, updates: Updates) -> None:
        """Resolve, encode and submit a call, then pass on what the engine says."""
        resolved = await self._resolve(updates.call)
        run = self._run_documents if resolved.merged.split else self._run_prompts
        await run(updates, resolved)

    async def check(self, parameters: Parameters) -> None:
        """Raise if no prompt could run with these parameters."""
        resolved = await self._resolve(Call([[0]], parameters))
        await self.grammars.rules("", resolved, [EncodedPrompt([0])])

    async def _run_prompts(self, updates: Updates, resolved: Resolved) -> None:
        call = updates.call
        async with self._hook(call, resolved) as hook:
            prompts = await self._encode(call, resolved, hook)
            most, context = self.model.settings.max_reply_tokens, self.model.backend.limits.context
            resolved = within_reply_limit(call, resolved, prompts, most, context)
            rules = await self.grammars.rules(call.owner, resolved, prompts)
            resolved = replace(resolved, warnings=[*resolved.warnings, *rules.warnings])
            processors = [self._processor(call, resolved, each, rules, hook) for each in prompts]
            call.exchange.jobs += [processor.record for processor in processors]
            with self.bridge.running() as (inbox, submit):
                submit(dict(enumerate(processors)))
                updates.accept(resolved)
                unfinished = len(processors)
                while unfinished:
                    place, events = await inbox.get()
                    update = await self._update(place, processors[place], events, hook)
                    unfinished -= update.reply is not None
                    if update.deltas or update.reply or update.prefill:
                        updates.put(update)

    async def _run_documents(self, updates: Updates, resolved: Resolved) -> None:
        """Run the parts in order, enough at once to fill the engine, and join their replies."""
        model, whole = self.model, updates.call
        split = partial(split_documents, model, whole, resolved)
        documents = await self.workers.run(whole.owner, split)
        joiner = Joiner(whole, documents, model.settings.max_reply_tokens)
        parts = [part for document in documents for part in document.prompts]
        waiting, running = deque(enumerate(parts)), dict[int, OutputProcessor]()
        rows = min(2 * model.backend.limits.rows, model.settings.max_request_rows)
        call = replace(whole, prompts=parts[:1], stream=False)
        first = await self._encode(call, resolved, Hook())
        rules = await self.grammars.rules(call.owner, resolved, first)
        resolved = replace(resolved, warnings=[*resolved.warnings, *rules.warnings])
        async with self._hook(call, resolved) as hook:
            with self.bridge.running() as (inbox, submit):
                while waiting or running:
                    while waiting and len(running) < max(1, rows // resolved.width):
                        place, part = waiting.popleft()
                        # A part's latencies count from now, not from the call's arrival.
                        one = replace(call, prompts=[part], exchange=CallRecord())
                        (prompt,) = await self._encode(one, resolved, hook)
                        own = for_part(model, resolved, len(prompt))
                        running[place] = self._processor(one, own, prompt, rules, hook)
                        submit({place: running[place]})
                        updates.accept(resolved)
                        await asyncio.sleep(0)  # other calls go on meanwhile
                    place, events = await inbox.get()
                    update = await self._update(place, running.pop(place), events, hook)
                    assert update.reply  # a part is not streamed
                    for joined in joiner.add(place, update.reply, resolved.warnings):
                        updates.put(joined)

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

    def _processor(
        self, call: Call, resolved: Resolved, prompt: EncodedPrompt, rules: TextRules, hook: Hook
    ) -> OutputProcessor:
        grammar = rules.start(self.model.tokenizer, resolved, prompt)
        request = build_request(self.model, resolved, prompt, grammar)
        request = replace(request, keep_hidden=hook.needs_hidden_states, owner=call.owner)
        latency = LatencyStreamer(call.exchange.arrived, self.metrics.observe_token)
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
        deltas = [d for e in events if isinstance(e, Progress) for d in processor.deltas(e)]
        if not isinstance(last, Finished):
            return Update(place, deltas, None, prefill)
        tokens = len(last.prompt_tokens) + sum(len(each.tokens) for each in last.completions)
        heavy = tokens * (1 + request.top_n_tokens) > LARGE_REPLY
        reply = await self.workers.run(request.owner, partial(processor.reply, last), heavy)
        reply = await hook.finish(place, request, last.completions[0], reply)
        return Update(place, deltas, reply, prefill)
