"""The memory's hook: it recalls before a prompt runs, and learns from it afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..contracts import Completion, Request, Token
from ..errors import ContextLengthError, GenerationError, InvalidRequestError
from ..service.calls import Call, MemoryReport, Prompt, Reply
from ..service.hooks import Hook
from ..service.prompts import EncodedPrompt, encode
from ..service.resolve import Resolved
from ..text.chat import Conversation, Message
from .archive import is_sound
from .rules import State
from .store import Address, Snapshot
from .words import split_episodes

if TYPE_CHECKING:
    from .manager import MemoryManager

HEADING = "The user said earlier:"
MOST_RECALLED = 3
LONGEST_UNREAD = 32_000  # characters that are kept of a text, even where `truncate` reads fewer


class MemoryHook(Hook):
    """One call's reading of a memory, and its writing to it."""

    def __init__(self, memories: MemoryManager, call: Call, resolved: Resolved) -> None:
        self._memories, self._model = memories, memories.model
        self._call, self._resolved = call, resolved
        name = resolved.merged.memory_id
        if name is None and call.parameters.update_rule in ("ema", "surprise"):
            raise InvalidRequestError.about("{update_rule} needs a {memory_id} to write to")
        self.address = None if name is None else Address(call.owner, name)
        self._rule = "none" if name is None else resolved.merged.update_rule or "ema"
        self._writes = self.needs_hidden_states = self._rule != "none"
        if self._writes and len(call.prompts) * resolved.sequences > 1:
            raise InvalidRequestError.about(
                'several prompts or sequences cannot write to a memory; set {update_rule} to "none"'
            )
        self._snapshot: Snapshot | None = None
        self._recalled: list[list[str]] = []  # for each prompt

    async def prepare(self, prompt: Prompt, encoded: EncodedPrompt) -> EncodedPrompt:
        memories, owner = self._memories, self._call.owner
        if self.address:
            read = partial(memories.store.read, self.address, _last_said(prompt))
            self._snapshot = await memories.queries.run(owner, read)
        return await memories.arithmetic.run(owner, partial(self._with_memory, prompt, encoded))

    async def finish(self, place: int, request: Request, best: Completion, reply: Reply) -> Reply:
        """Store the turn before its reply is sent, so that a reply proves that it is durable."""
        memories, address = self._memories, self.address
        if self._writes and address:
            # In two steps, so that a caller who hangs up during the first leaves no trace.
            learn = partial(self._learned, request, best.tokens)
            state, said = await memories.arithmetic.run(address.owner, learn)
            write = partial(memories.store.write, address, self._snapshot, state, said)
            await memories.queries.run(address.owner, write)
        name = self._resolved.merged.memory_id
        report = MemoryReport(name, self._rule, self._writes, self._recalled[place])
        return replace(reply, memory=report)

    def _with_memory(self, prompt: Prompt, encoded: EncodedPrompt) -> EncodedPrompt:
        """The prompt with its episodes, and with the memory's vector in front."""
        vectors = self._memories.vectors
        recalled: list[str] = []
        if self._snapshot:
            encoded, recalled = self._with_episodes(prompt, encoded, self._snapshot.recalled)
        self._recalled.append(recalled)
        vector = vectors.read(self._state, vectors.query(encoded.ids, encoded.embeddings))
        if encoded.embeddings is not None:
            vector = np.concatenate([vector, encoded.embeddings])
        return replace(encoded, embeddings=vector, virtual_tokens=1)

    @property
    def _state(self) -> State:
        return self._snapshot.state if self._snapshot else self._memories.vectors.initial

    def _learned(self, request: Request, tokens: Sequence[Token]) -> tuple[State, list[str]]:
        vectors, prompt = self._memories.vectors, self._call.prompts[0]
        first = vectors.query(request.prompt, request.embeddings)
        queries = torch.cat([first, vectors.embed([token.id for token in tokens])[:-1]])
        hidden = torch.from_numpy(np.array([token.hidden for token in tokens]))
        state = vectors.written(self._state, self._rule, queries, hidden)
        if not is_sound(state):
            raise GenerationError("the memory's update diverged, and was not stored")
        said = _last_said(prompt)
        if self._resolved.prompt.truncate:  # bounds the work on a text of any length
            tokenizer = self._model.tokenizer
            most = max(LONGEST_UNREAD, len(tokenizer.decode(request.prompt)))
            said = said[-min(most, tokenizer.longest_piece * self._resolved.prompt.truncate) :]
        return state, split_episodes(said)

    def _with_episodes(
        self, prompt: Prompt, encoded: EncodedPrompt, ranked: Sequence[str]
    ) -> tuple[EncodedPrompt, list[str]]:
        """The prompt with the best episodes that fit beside it and its output."""
        model, resolved, limits = self._model, self._resolved, self._model.backend.limits
        room = min(limits.context, limits.cells) - len(encoded) - 1
        spare = room - resolved.width * (resolved.merged.max_new_tokens or (room + 1) // 2)
        longest = len(encoded) + min(model.settings.memory_recall_tokens, spare)
        longest = min(longest, resolved.prompt.truncate or longest)
        known = _texts(prompt)
        chosen: list[str] = []
        for episode in [text for text in ranked if text not in known][: 2 * MOST_RECALLED]:
            if len(chosen) == MOST_RECALLED or longest <= len(encoded):
                break
            try:
                extended = _reminded(
                    prompt, [model.tokenizer.escape(e) for e in (*chosen, episode)]
                )
                trial = encode(model, extended, replace(resolved.prompt, truncate=None))
            except ContextLengthError:
                continue
            if len(trial) <= longest:
                encoded, chosen = trial, [*chosen, episode]
        return encoded, chosen


def _last_said(prompt: Prompt) -> str:
    if isinstance(prompt, Conversation):
        return next((m.content for m in reversed(prompt.messages) if m.role == "user"), "")
    return prompt if isinstance(prompt, str) else ""


def _texts(prompt: Prompt) -> str:
    if isinstance(prompt, Conversation):
        return "\n".join(message.content for message in prompt.messages)
    return _last_said(prompt)


def _reminded(prompt: Prompt, best_first: Sequence[str]) -> Prompt:
    """The prompt with episodes in its system message, the best last, where models use it most."""
    lines = "\n".join(reversed(best_first))
    if not isinstance(prompt, Conversation):
        return f"{lines}\n{prompt}"
    first, *rest = prompt.messages
    if first.role in ("system", "developer"):
        return Conversation(
            [replace(first, content=f"{first.content}\n\n{HEADING}\n{lines}"), *rest]
        )
    return Conversation([Message("system", f"{HEADING}\n{lines}"), first, *rest])
