"""One call's dealings with its memory: what it reads before it runs, and writes after."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from ..contracts import Request, Token
from ..errors import ContextLengthError, GenerationError, InvalidRequestError
from ..memory.archive import is_sound
from ..memory.rules import State
from ..memory.store import Address, Snapshot
from ..memory.words import pieces
from ..text.chat import Conversation, Message
from .calls import Call, MemoryReport, Prompt
from .checks import sequence_count
from .memories import Memories
from .model import Model
from .parameters import Parameters
from .prompts import Encoded, encode

HEADING = "The user said earlier:"
MOST_RECALLED = 3


class Turn:
    def __init__(self, memories: Memories, model: Model, call: Call, merged: Parameters) -> None:
        self._memories, self._model, self._call, self._merged = memories, model, call, merged
        name = merged.memory_id
        if name is None and call.parameters.update_rule in ("ema", "surprise"):
            raise InvalidRequestError("`update_rule` needs a `memory_id` to write to")
        self._address = None if name is None else Address(call.exchange.owner, name)
        self._rule = "none" if name is None else merged.update_rule or "ema"
        self.writes = self._rule != "none"
        if self.writes and len(call.prompts) * sequence_count(merged) > 1:
            raise InvalidRequestError(
                'several prompts or sequences cannot write to a memory; set `update_rule` to "none"'
            )
        self._snapshot: Snapshot | None = None

    @asynccontextmanager
    async def in_order(self) -> AsyncIterator[None]:
        async with self._memories.alone_with(self._address) if self._address else nullcontext():
            yield

    def read(self, prompt: Prompt, encoded: Encoded) -> tuple[Encoded, MemoryReport]:
        """The prompt with its episodes and its vector. Blocks."""
        vectors = self._memories.vectors
        recalled: list[str] = []
        if self._address:
            self._snapshot = self._memories.store.read(self._address, _last_said(prompt))
        if self._snapshot:
            encoded, recalled = self._with_episodes(prompt, encoded, self._snapshot.recalled)
        vector = vectors.read(self._state, vectors.query(encoded.ids, encoded.embeddings))
        if encoded.embeddings is not None:
            vector = np.concatenate([vector, encoded.embeddings])
        report = MemoryReport(self._merged.memory_id, self._rule, self.writes, recalled)
        return replace(encoded, embeddings=vector), report

    async def write(self, request: Request, tokens: Sequence[Token]) -> None:
        """In two steps, so that a caller who hangs up during the first leaves no trace."""
        memories, address = self._memories, self._address
        if self.writes and address:
            state, said = await memories.call(lambda: self._learned(request, tokens))
            await memories.call(lambda: memories.store.write(address, self._snapshot, state, said))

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
        if self._merged.truncate:  # bounds the work on a text of any length
            said = said[-self._model.codec.longest_piece * self._merged.truncate :]
        return state, pieces(said)

    def _with_episodes(
        self, prompt: Prompt, encoded: Encoded, ranked: Sequence[str]
    ) -> tuple[Encoded, list[str]]:
        """As many of the best as fit, beside the whole prompt and the output that was asked for."""
        model, merged, limits = self._model, self._merged, self._model.backend.limits
        room = min(limits.context, limits.cells) - len(encoded) - 1
        width = max(merged.num_beams or 1, sequence_count(merged))
        spare = room - width * (merged.max_new_tokens or (room + 1) // 2)
        longest = len(encoded) + min(model.settings.memory_recall_tokens, spare)
        longest = min(longest, merged.truncate or longest)
        known = _texts(prompt)
        chosen: list[str] = []
        for episode in [text for text in ranked if text not in known][: 2 * MOST_RECALLED]:
            if len(chosen) == MOST_RECALLED or longest <= len(encoded):
                break
            try:
                extended = _reminded(prompt, [*chosen, episode])
                trial = encode(model, extended, None, self._call.dialect.add_special_tokens)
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
    """Small models use a fact best from the system message, and the last one most."""
    lines = "\n".join(reversed(best_first))
    if not isinstance(prompt, Conversation):
        return f"{lines}\n{prompt}"
    first, *rest = prompt.messages
    if first.role == "system":
        return Conversation([Message("system", f"{first.content}\n\n{HEADING}\n{lines}"), *rest])
    return Conversation([Message("system", f"{HEADING}\n{lines}"), first, *rest])
