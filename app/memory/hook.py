"""The memory's hook: it recalls before a prompt runs, and learns from it afterwards."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ..chat import Conversation, Message
from ..contracts import Completion, Request, Slots, Token
from ..errors import GenerationError, InvalidRequestError
from ..models.memory import State, is_sound
from ..service.calls import Call, Prompt
from ..service.hooks import Hook
from ..service.outputs import MemoryDetails
from ..service.prepare.prompts import EncodedPrompt, encode
from ..service.prepare.resolve import Resolved, resolve
from ..service.replies import Reply
from .judge import LIKELY, Judged
from .memories import Memories, NewText
from .recall import Purpose
from .recall.encoders import QUERY_CHARACTERS
from .recall.search import Scan
from .reminder import FOR_A_QUESTION, FOR_THE_REST, last_said, outdated, with_episodes
from .store import Address, StoredMemory
from .store.episodes import Episode

MATRIX_RULES = ("ema", "surprise")
LONGEST_UNREAD = 32_000  # characters that are kept of a text, even where `truncate` reads fewer
SHORTEST_EPISODE = 4  # tokens, by which the number of episodes that can fit is bounded
# The defaults of a chat turn that answers from recalled facts. Sampling would garble a name.
ANSWERING = {"temperature": 0, "max_new_tokens": 256}


class MemoryHook(Hook):
    """One call's reading of a memory, and its writing to it."""

    def __init__(self, memories: Memories, call: Call, resolved: Resolved) -> None:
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
        self._stored: StoredMemory | None = None
        self._slots: Slots | None = None
        self._new_text: NewText | None = None  # if the call writes
        self._recalled: list[list[Episode]] = []  # for each prompt
        self._outdated: set[int] = set()
        self._answers = False  # the last prompt is a chat whose question recalled facts will answer

    async def prepare(self, prompt: Prompt, encoded: EncodedPrompt) -> EncodedPrompt:
        memories, address = self._memories, self.address
        if address and not self._recalled:
            self._stored = await self._query(partial(memories.store.read, address))
        said, sentences = await self._read(prompt, encoded)
        if address and self._rule != "none":
            keep = partial(self._text_to_keep, prompt, encoded, said, sentences)
            self._new_text, texts = await self._arithmetic(keep), [x.text for x in sentences]
            await self._query(partial(memories.store.check_room, address, self._stored, texts))
        encoded = await self._with_episodes(prompt, encoded, sentences)
        if self._reads_matrix:
            encoded = await self._arithmetic(partial(self._with_vector, encoded))
        # A wish hides nothing until it is written. An answer needs no slots, and they cut it short.
        if self._answers or any(each.kind == "wish" for each in sentences):
            return encoded
        self._slots = self._slots or await self._read_slots()
        return replace(encoded, slots=self._slots)

    def adjusted(self, resolved: Resolved) -> Resolved:
        """A protocol's own defaults stay, and so does any sampling that was asked for."""
        call, model = self._call, self._model
        alone = len(call.prompts) * resolved.sequences == 1
        if not (self._answers and alone and call.dialect.defaults is None):
            return resolved
        dialect = replace(call.dialect, defaults={**model.backend_defaults, **ANSWERING})
        answering = resolve(model, replace(call, dialect=dialect))
        return resolved if answering.merged.do_sample else answering

    async def finish(self, place: int, request: Request, best: Completion, reply: Reply) -> Reply:
        """Store the turn before its reply is sent, so that a reply proves that it is durable."""
        memories, address, recalled = self._memories, self.address, self._recalled[place]
        hidden = []
        if self._new_text and address:
            # The write comes last, so that a caller who hangs up before it leaves no trace.
            change = await memories.change(address.owner, [self._new_text], request.variant)
            if self.needs_hidden_states:
                state = await self._arithmetic(partial(self._learned, request, best.tokens))
                change = replace(change, state=state)
            hidden = await memories.write(address, self._stored, [self._new_text], change)
        if recalled and not self.needs_hidden_states:  # a new vector voids the cache anyway
            await self._prefetch(self._call.prompts[place], request, reply)
        details = MemoryDetails(
            memory_id=self._resolved.merged.memory_id,
            update_rule=self._rule,
            written=bool(self._new_text),
            episodes=[each.text for each in recalled],
            outdated=[each.text for each in recalled if each.id in self._outdated],
            hidden=hidden,
        )
        return replace(reply, memory=details)

    async def _read(self, prompt: Prompt, encoded: EncodedPrompt) -> tuple[str, list[Judged]]:
        """The caller's text and its sentences, as far as the memory has a use for them."""
        said, tokenizer = last_said(prompt), self._model.tokenizer
        if self._rule == "none":
            said = said[-QUERY_CHARACTERS:] if self._stored else ""
        elif truncate := self._resolved.prompt.truncate:  # bounds the work on a text of any length
            kept = await self._arithmetic(partial(tokenizer.decode, encoded.ids))
            said = said[-min(max(LONGEST_UNREAD, len(kept)), tokenizer.longest_piece * truncate) :]
        return said, (await self._memories.read(self._call.owner, [said]))[0] if said else []

    def _text_to_keep(
        self, prompt: Prompt, encoded: EncodedPrompt, said: str, sentences: Sequence[Judged]
    ) -> NewText:
        with_slots = self._memories.learns_slots(self._rule)
        if not isinstance(prompt, str | Conversation):
            return NewText([], encoded.ids if with_slots else [])
        return self._memories.new_text(said, sentences, with_slots)

    async def _with_episodes(
        self, prompt: Prompt, encoded: EncodedPrompt, sentences: Sequence[Judged]
    ) -> EncodedPrompt:
        memories, memory, owner = self._memories, self._stored, self._call.owner
        budget, purpose = self._model.settings.memory_recall_tokens, _purpose(sentences)
        if not (memory and memory.row.episodes and purpose and budget):
            self._recalled.append([])
            self._answers = False
            return encoded
        scan = await memories.reviewer.scan(owner, memory.row.key)
        said, most = _query_of(prompt, sentences), min(budget // SHORTEST_EPISODE, 1000)
        withheld = await self._wished_away(scan, sentences)
        found = await memories.recall.recollect(owner, scan, said, purpose, most, withheld)
        fit = partial(with_episodes, self._model, self._resolved, prompt, encoded, found)
        looks_up = {each.kind for each in sentences} & {"question", "request"} == {"question"}
        closing = FOR_A_QUESTION if looks_up else FOR_THE_REST
        encoded, recalled = await self._arithmetic(partial(fit, closing))
        self._answers = looks_up and bool(recalled) and isinstance(prompt, Conversation)
        self._recalled.append(recalled)
        self._outdated |= outdated(found.corrections)
        return replace(encoded, warnings=[*encoded.warnings, *scan.warnings])

    async def _wished_away(self, scan: Scan, sentences: Sequence[Judged]) -> set[int]:
        """What the turn's wishes are going to hide, for a turn that also asks something."""
        named, number = set[int](), int(scan.outline.ids.max(initial=0)) + 1
        for place, wish in enumerate(sentences):
            means_own = wish.leans and any(each.kind == "fact" for each in sentences[:place])
            if wish.kind != "wish" or means_own:
                continue
            episode = Episode(number, wish.text, time.time(), "wish", number)
            named |= await self._memories.reviewer.named(self._call.owner, scan, episode, wish)
        return named

    async def _read_slots(self) -> Slots | None:
        if not (self._stored and (groups := self._stored.learned.slot_groups)):
            return None
        silenced = await self._query(partial(self._memories.store.silenced, self._stored.row.key))
        heard = [each for each in groups if not (silenced and each.is_from(silenced))]
        return await self._memories.slot_maker.slots(self._call.owner, heard)

    @property
    def _reads_matrix(self) -> bool:
        """A matrix that is neither the checkpoint's own nor written to is only noise."""
        written = self._stored and self._stored.learned.state
        return bool(written) or self._memories.model_has_memory

    @property
    def _state(self) -> State:
        stored = self._stored.learned.state if self._stored else None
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
        cached = self._model.caches_prefixes and not request.pictures
        if not (cached and isinstance(prompt, Conversation)) or answer.tool_calls:
            return
        turns = [*prompt.messages, Message("assistant", answer.text), Message("user", ".")]
        with suppress(InvalidRequestError):  # the next turn will be told why
            following = partial(encode, self._model, Conversation(turns), self._resolved.prompt)
            if len(ids := (await self._arithmetic(following)).ids) + 2 <= limits.cells:
                warming = Request(ids, 1, request.embeddings, owner=request.owner)
                warming = replace(warming, variant=request.variant, arrived=request.arrived)
                self._memories.bridge.prefetch(warming)


def _purpose(sentences: Sequence[Judged]) -> Purpose | None:
    """Why a turn would recall. One that only wishes to forget has no reason to.

    Nor has one that announces a change: shown the old fact, a small model insists on it.
    """
    kinds = {each.kind for each in sentences}
    if any(each.asks and each.kind != "wish" for each in sentences):
        return "question"
    if "request" in kinds:
        return "request"
    withdraws = "wish" in kinds or any(each.changes > LIKELY for each in sentences)
    return "statement" if kinds and not withdraws else None


def _query_of(prompt: Prompt, sentences: Sequence[Judged]) -> str:
    """What is searched for. "Where does she live?" needs the user's turn before it as well."""
    messages = prompt.messages if isinstance(prompt, Conversation) else ()
    turns = [each.text for each in messages if each.role == "user"] or [last_said(prompt)]
    return " ".join(turns[-2 if sentences[0].leans else -1 :])
