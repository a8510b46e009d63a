"""The memory's hook: it recalls before a prompt runs, and learns from it afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..contracts import Completion, Request, Slots, Token
from ..errors import GenerationError, InvalidRequestError
from ..models.memory import State, is_sound
from ..service.calls import Call, MemoryReport, Prompt, Reply
from ..service.hooks import Hook
from ..service.prompts import EncodedPrompt, encode
from ..service.resolve import Resolved
from ..text.chat import Conversation, Message
from .episodes import Episode
from .reminders import last_said, with_episodes
from .store import Address, Snapshot
from .turns import Said

if TYPE_CHECKING:
    from .manager import MemoryManager

MATRIX_RULES = ("ema", "surprise")
LONGEST_UNREAD = 32_000  # characters that are kept of a text, even where `truncate` reads fewer
SHORTEST_EPISODE = 4  # tokens, by which the number of episodes that can fit is bounded


class MemoryHook(Hook):
    """One call's reading of a memory, and its writing to it."""

    def __init__(self, memories: MemoryManager, call: Call, resolved: Resolved) -> None:
        self._memories, self._model = memories, memories.model
        self._call, self._resolved = call, resolved
        self._arithmetic = partial(memories.threads.arithmetic.run, call.owner)
        self._query = partial(memories.threads.queries.run, call.owner)
        name = resolved.merged.memory_id
        if name is None and call.parameters.update_rule not in (None, "none"):
            raise InvalidRequestError.about("{update_rule} needs a {memory_id} to write to")
        self.address = None if name is None else Address(call.owner, name)
        self._rule = "none" if name is None else resolved.merged.update_rule or memories.rule
        self.needs_hidden_states = self._rule in MATRIX_RULES
        if self._rule != "none" and len(call.prompts) * resolved.sequences > 1:
            raise InvalidRequestError.about(
                'several prompts or sequences cannot write to a memory; set {update_rule} to "none"'
            )
        self._snapshot: Snapshot | None = None
        self._slots: Slots | None = None
        self._said: Said | None = None  # if the call writes
        self._recalled: list[list[Episode]] = []  # for each prompt

    async def prepare(self, prompt: Prompt, encoded: EncodedPrompt) -> EncodedPrompt:
        memories, address = self._memories, self.address
        if address and not self._recalled:
            self._snapshot = await self._query(partial(memories.store.read, address))
            lessons = self._snapshot.learned.lessons if self._snapshot else ()
            self._slots = await memories.teacher.slots(address.owner, lessons)
        if address and self._rule != "none":
            self._said = await self._arithmetic(partial(self._what_was_said, prompt, encoded))
            check = partial(memories.store.check_room, address, self._snapshot, self._said.episodes)
            await self._query(check)
        encoded = await self._with_episodes(prompt, encoded)
        if self._reads_matrix:
            encoded = await self._arithmetic(partial(self._with_vector, encoded))
        return replace(encoded, slots=self._slots)

    async def finish(self, place: int, request: Request, best: Completion, reply: Reply) -> Reply:
        """Store the turn before its reply is sent, so that a reply proves that it is durable."""
        memories, address, recalled = self._memories, self.address, self._recalled[place]
        if self._said and address:
            # The write comes last, so that a caller who hangs up before it leaves no trace.
            change = await memories.scribe.change(address.owner, [self._said], request.variant)
            if self.needs_hidden_states:
                state = await self._arithmetic(partial(self._learned, request, best.tokens))
                change = replace(change, state=state)
            await self._query(partial(memories.store.write, address, self._snapshot, change))
        if recalled and not self.needs_hidden_states:  # a new vector voids the cache anyway
            await self._prefetch(self._call.prompts[place], request, reply)
        name, texts = self._resolved.merged.memory_id, [each.text for each in recalled]
        return replace(reply, memory=MemoryReport(name, self._rule, bool(self._said), texts))

    def _what_was_said(self, prompt: Prompt, encoded: EncodedPrompt) -> Said:
        teach, tokenizer = self._rule == "associative", self._model.tokenizer
        if not isinstance(prompt, str | Conversation):
            return Said([], encoded.ids if teach else [])
        said = last_said(prompt)
        if truncate := self._resolved.prompt.truncate:  # bounds the work on a text of any length
            most = max(LONGEST_UNREAD, len(tokenizer.decode(encoded.ids)))
            said = said[-min(most, tokenizer.longest_piece * truncate) :]
        return self._memories.scribe.said(said, teach)

    async def _with_episodes(self, prompt: Prompt, encoded: EncodedPrompt) -> EncodedPrompt:
        recall, settings, memory = self._memories.recall, self._model.settings, self._snapshot
        budget = settings.memory_recall_tokens * settings.memory_episodes
        recalled: list[Episode] = []
        if budget and memory and memory.row.episodes and (said := last_said(prompt)).strip():
            most = min(budget // SHORTEST_EPISODE, 1000)
            found = await recall.find(self._call.owner, memory.row.key, said, most)
            topics = await self._arithmetic(partial(recall.search.topics, found))
            encoded, recalled = await self._arithmetic(
                partial(with_episodes, self._model, self._resolved, prompt, encoded, topics)
            )
            encoded = replace(encoded, warnings=[*encoded.warnings, *found.warnings])
        self._recalled.append(recalled)
        return encoded

    @property
    def _reads_matrix(self) -> bool:
        """A matrix that is neither the checkpoint's own nor written to is only noise."""
        written = self._snapshot and self._snapshot.learned.state
        return bool(written) or self._memories.model_has_memory

    @property
    def _state(self) -> State:
        stored = self._snapshot.learned.state if self._snapshot else None
        return stored or self._memories.matrix.initial

    def _with_vector(self, encoded: EncodedPrompt) -> EncodedPrompt:
        matrix = self._memories.matrix
        vector = matrix.read(self._state, matrix.query(encoded.ids, encoded.embeddings))
        if encoded.embeddings is not None:
            vector = np.concatenate([vector, encoded.embeddings])
        return replace(encoded, embeddings=vector, virtual_tokens=1)

    def _learned(self, request: Request, tokens: Sequence[Token]) -> State:
        matrix = self._memories.matrix
        first = matrix.query(request.prompt, request.embeddings)
        queries = torch.cat([first, matrix.embed([token.id for token in tokens])[:-1]])
        hidden = torch.from_numpy(np.array([token.hidden for token in tokens]))
        state = matrix.written(self._state, self._rule, queries, hidden)
        if not is_sound(state):
            raise GenerationError("the memory's update diverged, and was not stored")
        return state

    async def _prefetch(self, prompt: Prompt, request: Request, reply: Reply) -> None:
        """Cache the conversation as its next turn will have it, which is without these episodes."""
        limits, answer = self._model.backend.limits, reply.answers[0]
        cached = limits.prefix_cache and self._model.settings.prefix_cache_tokens != 0
        if not (cached and isinstance(prompt, Conversation)) or answer.tool_calls:
            return
        turns = [*prompt.messages, Message("assistant", answer.text), Message("user", ".")]
        with suppress(InvalidRequestError):  # the next turn will be told why
            following = partial(encode, self._model, Conversation(turns), self._resolved.prompt)
            if len(ids := (await self._arithmetic(following)).ids) + 2 <= limits.cells:
                owner, variant = request.owner, request.variant
                warming = Request(ids, 1, request.embeddings, owner=owner, variant=variant)
                self._memories.bridge.prefetch(warming)
