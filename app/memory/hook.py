"""The memory's hook: it recalls before a prompt runs, and learns from it afterwards."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from itertools import groupby

import numpy as np
import torch

from ..chat import IN_PLACE, Conversation, Message
from ..contracts import Completion, Request, Slots, Token
from ..errors import ContextLengthError, GenerationError, InvalidRequestError
from ..models.memory import State, is_sound
from ..service.calls import Call, Prompt
from ..service.hooks import Hook
from ..service.model import Model
from ..service.outputs import MemoryDetails
from ..service.prepare.pictures import INLINE
from ..service.prepare.prompts import EncodedPrompt, encode
from ..service.prepare.resolve import Resolved
from ..service.replies import Reply
from .memories import Memories, NewText
from .store import Address, Snapshot
from .store.episodes import Episode

MATRIX_RULES = ("ema", "surprise")
LONGEST_UNREAD = 32_000  # characters that are kept of a text, even where `truncate` reads fewer
SHORTEST_EPISODE = 4  # tokens, by which the number of episodes that can fit is bounded

Topics = Sequence[Sequence[Episode]]  # the best first, and the best of each first

LINE = 'The user said{date}: "{text}"'
CLOSING = "Answer the user's question using this information."
LINE_TOKENS = 4  # at the least, besides an episode's own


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
        self._snapshot: Snapshot | None = None
        self._slots: Slots | None = None
        self._new_text: NewText | None = None  # if the call writes
        self._recalled: list[list[Episode]] = []  # for each prompt

    async def prepare(self, prompt: Prompt, encoded: EncodedPrompt) -> EncodedPrompt:
        memories, address = self._memories, self.address
        if address and not self._recalled:
            self._snapshot = await self._query(partial(memories.store.read, address))
            slot_groups = self._snapshot.learned.slot_groups if self._snapshot else ()
            self._slots = await memories.slot_maker.slots(address.owner, slot_groups)
        if address and self._rule != "none":
            self._new_text = await self._arithmetic(partial(self._text_to_keep, prompt, encoded))
            check = partial(
                memories.store.check_room, address, self._snapshot, self._new_text.episodes
            )
            await self._query(check)
        encoded = await self._with_episodes(prompt, encoded)
        if self._reads_matrix:
            encoded = await self._arithmetic(partial(self._with_vector, encoded))
        return replace(encoded, slots=self._slots)

    async def finish(self, place: int, request: Request, best: Completion, reply: Reply) -> Reply:
        """Store the turn before its reply is sent, so that a reply proves that it is durable."""
        memories, address, recalled = self._memories, self.address, self._recalled[place]
        if self._new_text and address:
            # The write comes last, so that a caller who hangs up before it leaves no trace.
            change = await memories.change(address.owner, [self._new_text], request.variant)
            if self.needs_hidden_states:
                state = await self._arithmetic(partial(self._learned, request, best.tokens))
                change = replace(change, state=state)
            await self._query(partial(memories.store.write, address, self._snapshot, change))
        if recalled and not self.needs_hidden_states:  # a new vector voids the cache anyway
            await self._prefetch(self._call.prompts[place], request, reply)
        details = MemoryDetails(
            memory_id=self._resolved.merged.memory_id,
            update_rule=self._rule,
            written=bool(self._new_text),
            episodes=[each.text for each in recalled],
        )
        return replace(reply, memory=details)

    def _text_to_keep(self, prompt: Prompt, encoded: EncodedPrompt) -> NewText:
        with_slots, tokenizer = self._rule == "associative", self._model.tokenizer
        if not isinstance(prompt, str | Conversation):
            return NewText([], encoded.ids if with_slots else [])
        said = last_said(prompt)
        if truncate := self._resolved.prompt.truncate:  # bounds the work on a text of any length
            most = max(LONGEST_UNREAD, len(tokenizer.decode(encoded.ids)))
            said = said[-min(most, tokenizer.longest_piece * truncate) :]
        return self._memories.new_text(said, with_slots)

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


def last_said(prompt: Prompt) -> str:
    if isinstance(prompt, Conversation):
        return next((m.text for m in reversed(prompt.messages) if m.role == "user"), "")
    return INLINE.sub(r"\1 ", prompt) if isinstance(prompt, str) else ""


def with_episodes(
    model: Model, resolved: Resolved, prompt: Prompt, plain: EncodedPrompt, topics: Topics
) -> tuple[EncodedPrompt, list[Episode]]:
    """The prompt with the best episodes that fit beside it and its output, and those episodes."""
    limits, options = model.backend.limits, replace(resolved.prompt, truncate=None)
    room = min(limits.context, limits.cells) - len(plain) - 1
    spare = room - resolved.width * (resolved.merged.max_new_tokens or (room + 1) // 2)
    budget = min(model.settings.memory_recall_tokens, spare)
    longest = min(len(plain) + budget, resolved.prompt.truncate or limits.input_tokens)
    topics, escape = _unknown(prompt, topics), model.tokenizer.escape
    costs: dict[Episode, int] = {}  # of the chosen ones
    left = longest - len(plain)
    for topic in topics:
        for episode in dict.fromkeys(
            [max(topic, key=_newness), *topic]
        ):  # never the old fact alone
            cost = len(model.tokenizer.encode(escape(episode.text), False))
            cost += LINE_TOKENS if isinstance(prompt, Conversation) else 1
            if cost > left:
                break
            costs[episode], left = cost, left - cost
    while costs:  # the dates and the template's own tokens are not counted yet
        shown = [[replace(x, text=escape(x.text)) for x in topic if x in costs] for topic in topics]
        try:
            encoded = encode(model, _reminded(prompt, shown), options)
            excess = len(encoded) - longest
        except ContextLengthError:
            excess = 1
        if excess <= 0:
            return encoded, [episode for topic in topics for episode in topic if episode in costs]
        while costs and excess > 0:
            excess -= costs.popitem()[1]
    return plain, []


def _unknown(prompt: Prompt, topics: Topics) -> Topics:
    """The topics without what the prompt has already, unless that may correct what it lacks."""
    messages = prompt.messages if isinstance(prompt, Conversation) else ()
    known = " ".join(" ".join([each.text for each in messages] or [last_said(prompt)]).split())
    said, kept = " ".join(last_said(prompt).split()), []
    for topic in topics:
        if unknown := [each for each in topic if each.text not in known]:
            newest = max(topic, key=_newness)
            kept.append(unknown + [newest] * (newest not in unknown and newest.text not in said))
    return kept


def _reminded(prompt: Prompt, topics: Topics) -> Prompt:
    """The prompt with a system message of episodes before its last user turn.

    Small models hardly use what is in the user's own turn. Further up, the episodes would keep
    the turns after them out of the prefix cache.
    """
    if not isinstance(prompt, Conversation):
        return f"{_plain_lines(topics)}\n{prompt}"
    messages, note = [*prompt.messages], _note(topics)
    last = max(place for place, message in enumerate(messages) if message.role == "user")
    if last and (before := messages[last - 1]).role in ("system", "developer"):
        messages[last - 1] = replace(before, content=f"{before.content}\n\n{note}")
    else:
        messages.insert(last, Message("system", note, {IN_PLACE: True}))
    return Conversation(messages)


def _note(topics: Topics) -> str:
    """A line for each topic and day. A date is given where it differs from the one before.

    Like episodes may all be true, so none is called outdated. But small models believe what comes
    first or last, so the newest stands in both places, in case it is a correction.
    """
    lines, shown = [], None
    for topic in filter(None, topics):
        newest, *older = sorted(topic, key=_newness, reverse=True)
        for day, episodes in groupby([newest, *older, newest] if older else [newest], _day):
            date, shown = "" if day == shown else f" ({day})", day
            lines.append(LINE.format(date=date, text=" ".join(each.text for each in episodes)))
    return "\n".join([*lines, CLOSING])


def _plain_lines(topics: Topics) -> str:
    """A text goes on from its end, so here the best topic and its newest episode come last."""
    lines, day = [], None
    for episode in (each for topic in reversed(topics) for each in sorted(topic, key=_newness)):
        if day != (day := _day(episode)):
            lines.append(f"[{day}]")
        lines.append(episode.text)
    return "\n".join(lines)


def _newness(episode: Episode) -> int:
    return episode.id


def _day(episode: Episode) -> str:
    return datetime.fromtimestamp(episode.created, timezone.utc).date().isoformat()
