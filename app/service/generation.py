"""Generation: one call's way through the engine."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from ..contracts import Event, Progress
from ..workers import LONG_TEXT
from .calls import Call
from .documents.runner import PartRunner
from .documents.splitter import check_translations, for_prompt, in_parts, split_documents
from .hooks import Hook, OpenHook
from .parameters import Parameters
from .prepare.prompts import EncodedPrompt, characters
from .prepare.requests import within_reply_limit
from .prepare.resolve import Resolved, resolve
from .processor import OutputProcessor
from .replies import Update, Updates
from .steps import Steps


@dataclass(frozen=True, slots=True)
class Generator(Steps):
    """The runner of calls on one loaded model."""

    open_hook: OpenHook | None = None

    async def run(self, updates: Updates) -> None:
        """Resolve, encode and submit a call, then pass on what the engine says."""
        model, call = self.model, updates.call
        resolved = await self._resolve(call)
        check_translations(model, call, resolved)
        if any(in_parts(model, call, resolved, prompt) for prompt in call.prompts):
            merged, size = resolved.merged, sum(map(characters, call.prompts))
            heavy = size > LONG_TEXT or bool(merged.split or merged.format or merged.glossary)
            split = partial(split_documents, model, call, resolved)
            if any(documents := await self.workers.run(call.owner, split, heavy)):
                rules, resolved = await self.rules(call, resolved, [EncodedPrompt([0])])
                async with self._hook(call, resolved) as hook:
                    return await PartRunner(self, updates, resolved, rules, hook).run(documents)
        await self._run_prompts(updates, resolved)

    async def check(self, parameters: Parameters) -> None:
        """Raise if no prompt could run with these parameters."""
        resolved = await self._resolve(call := Call([[0]], parameters))
        await self.rules(call, resolved, [EncodedPrompt([0])])

    async def _run_prompts(self, updates: Updates, resolved: Resolved) -> None:
        call = updates.call
        async with self._hook(call, resolved) as hook:
            prompts = await self.encode(call, resolved, hook)
            resolved = hook.adjusted(resolved)
            most, context = self.model.settings.max_reply_tokens, self.model.backend.limits.context
            resolved = within_reply_limit(call, resolved, prompts, most, context)
            rules, resolved = await self.rules(call, resolved, prompts)
            sized = partial(for_prompt, self.model, call, resolved)
            processors = [
                self.processor(call, sized(given, len(each)), each, rules, hook)
                for given, each in zip(call.prompts, prompts, strict=True)
            ]
            for processor, prompt in zip(processors, prompts, strict=True):
                await self.show_pictures(processor, prompt)
            call.record.jobs += [processor.record for processor in processors]
            with self.bridge.running(partial(_pass_on, updates, processors)) as (inbox, submit):
                submit(dict(enumerate(processors)))
                updates.accept()
                unfinished = len(processors)
                while unfinished:
                    place, events = await inbox.get()
                    update = await self.update(place, processors[place], events, hook)
                    unfinished -= update.reply is not None
                    if update.pieces or update.reply or update.prefill:
                        updates.put(update)

    def _hook(self, call: Call, resolved: Resolved) -> AbstractAsyncContextManager[Hook]:
        return self.open_hook(call, resolved) if self.open_hook else nullcontext(Hook())

    async def _resolve(self, call: Call) -> Resolved:
        own = {**self.model.operator_defaults, **call.parameters.given()}
        heavy = (
            "grammar" in own or "tools" in own or 16 * len(own.get("mask_tokens", ())) > LONG_TEXT
        )
        return await self.workers.run(call.owner, partial(resolve, self.model, call), heavy)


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
