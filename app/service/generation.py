"""Generation: the steps that take one call through the engine."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from ..contracts import Event, Failed, Finished, Progress
from ..errors import GenerationError, TokenmillError
from ..telemetry.latency import LatencyStreamer
from ..telemetry.metrics import Metrics
from .bridge import Bridge
from .calls import Call, Update
from .hooks import Hook, OpenHook
from .model import Model
from .processor import OutputProcessor
from .prompts import EncodedPrompt, characters, encode
from .requests import build_request
from .resolve import Resolved, resolve
from .updates import Updates
from .workers import LARGE_REPLY, LONG_TEXT, Workers

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Generator:
    """The runner of calls on one loaded model."""

    model: Model
    bridge: Bridge
    workers: Workers
    metrics: Metrics
    open_hook: OpenHook | None = None

    async def run(self, updates: Updates) -> None:
        """Resolve, encode and submit a call, then pass on what the engine says."""
        call = updates.call
        own = {**self.model.operator_defaults, **call.parameters.given()}
        heavy = "grammar" in own or 16 * len(own.get("mask_tokens", ())) > LONG_TEXT
        resolved = await self.workers.run(partial(resolve, self.model, call), heavy)
        async with (
            self.open_hook(call, resolved) if self.open_hook else nullcontext(Hook()) as hook
        ):
            processors = await self._prepare(call, resolved, hook)
            call.exchange.jobs += [processor.record for processor in processors]
            with self.bridge.running(processors) as inbox:
                updates.accept(resolved)
                unfinished = len(processors)
                while unfinished:
                    place, events = await inbox.get()
                    update = await self._update(place, processors[place], events, hook)
                    unfinished -= update.reply is not None
                    if update.deltas or update.reply:
                        updates.put(update)

    async def _prepare(self, call: Call, resolved: Resolved, hook: Hook) -> list[OutputProcessor]:
        model, special = self.model, call.dialect.add_special_tokens
        heavy = sum(map(characters, call.prompts)) > LONG_TEXT
        prompts = []
        for prompt in call.prompts:
            encoding = partial(encode, model, prompt, resolved.truncate, special)
            prompts.append(await hook.prepare(prompt, await self.workers.run(encoding, heavy)))
        building = partial(self._processors, call, resolved, prompts, hook)
        return await self.workers.run(building, heavy=resolved.grammar is not None)

    def _processors(
        self, call: Call, resolved: Resolved, prompts: Sequence[EncodedPrompt], hook: Hook
    ) -> list[OutputProcessor]:
        model, processors = self.model, []
        for prompt in prompts:
            request = replace(
                build_request(model, resolved, prompt),
                keep_hidden=hook.needs_hidden_states,
                owner=call.owner,
            )
            latency = LatencyStreamer(call.exchange.arrived, self.metrics.observe_token)
            processors.append(OutputProcessor(model, call, resolved, prompt, request, latency))
        return processors

    async def _update(
        self, place: int, processor: OutputProcessor, events: Sequence[Event], hook: Hook
    ) -> Update:
        last, request = events[-1], processor.request
        if isinstance(last, Failed):
            raise _safe_to_show(last.error)
        deltas = [d for e in events if isinstance(e, Progress) for d in processor.deltas(e)]
        if not isinstance(last, Finished):
            return Update(place, deltas, None)
        tokens = len(last.prompt_tokens) + sum(len(each.tokens) for each in last.completions)
        heavy = tokens * (1 + request.top_n_tokens) > LARGE_REPLY
        reply = await self.workers.run(partial(processor.reply, last), heavy)
        return Update(place, deltas, await hook.finish(place, request, last.completions[0], reply))


def _safe_to_show(error: Exception) -> TokenmillError:
    if isinstance(error, TokenmillError):
        return error
    logger.error("A request failed in the engine", exc_info=error)
    return GenerationError(f"{type(error).__name__}; the server's log has the details")
