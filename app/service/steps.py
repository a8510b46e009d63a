"""The steps from a prompt to its job, and from the job's events to its reply."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..contracts import Event, Failed, Finished, Progress
from ..grammar import Grammars
from ..telemetry.latency import LatencyStreamer
from ..telemetry.metrics import Metrics
from ..text.transcript import Piece
from ..workers import LARGE_REPLY, LONG_TEXT, Workers
from .bridge import Bridge, safe_to_show
from .calls import Call
from .hooks import Hook
from .model import Model
from .pictures import PictureEncoder
from .prepare.prompts import EncodedPrompt, characters, encode
from .prepare.requests import build_request
from .prepare.resolve import Resolved
from .prepare.rules import TextRules
from .processor import OutputProcessor, check_conformance
from .replies import Update


@dataclass(frozen=True, slots=True)
class Steps:
    """What whole prompts and the parts of documents both go through, on one loaded model."""

    model: Model
    bridge: Bridge
    workers: Workers
    grammars: Grammars
    metrics: Metrics
    pictures: PictureEncoder

    async def show_pictures(self, processor: OutputProcessor, prompt: EncodedPrompt) -> None:
        """This takes long, so it comes after all else that could refuse the call."""
        if prompt.pictures:
            request = processor.request
            spans = await self.pictures.spans(prompt.pictures, request.owner, request.variant)
            processor.request = replace(request, pictures=spans)

    async def encode(self, call: Call, resolved: Resolved, hook: Hook) -> list[EncodedPrompt]:
        chat = resolved.prompt.chat
        heavy = sum(map(characters, call.prompts)) > LONG_TEXT or bool(chat.variables or chat.tools)
        prompts = []
        for prompt in call.prompts:  # one at a time, so that other calls get a thread between them
            encoding = partial(encode, self.model, prompt, resolved.prompt)
            encoded = await self.workers.run(call.owner, encoding, heavy)
            prompts.append(await hook.prepare(prompt, encoded))
        return prompts

    async def rules(
        self, call: Call, resolved: Resolved, prompts: Sequence[EncodedPrompt]
    ) -> tuple[TextRules, Resolved]:
        """The rules on the call's text, and its parameters with the warnings that those add."""
        rules = TextRules(self.grammars, self.model, call.owner, resolved)
        notes = await rules.compile(prompts)
        warnings = [*resolved.warnings, *notes]
        return rules, replace(resolved, warnings=warnings, unenforced=bool(notes))

    def processor(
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

    async def update(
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
