"""Recalled facts in a prompt: which of them fit, and how they are worded."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from itertools import groupby

from ..chat import IN_PLACE, Conversation, Message
from ..errors import ContextLengthError
from ..service.calls import Prompt
from ..service.model import Model
from ..service.prepare.pictures import INLINE
from ..service.prepare.prompts import EncodedPrompt, encode
from ..service.prepare.resolve import Resolved
from .recall.search import Recollection
from .store.corrections import Correction
from .store.episodes import Episode

# The wording with which small models answered best, and did not repeat it.
SAID = 'The user said: "{}"'
OUTDATED = 'It is no longer true that "{}"'
CORRECTING = 'Instead, the user says: "{}"'
UPDATING = 'Update from the user: "{}"'
# With no closing, a small model goes on with these lines. Only a question wants a short answer.
FOR_A_QUESTION = (
    'Answer the question from all of this, in one sentence, as in "Your ... is ..." or "You ...".'
)
FOR_THE_REST = (
    'Answer the user directly, using these facts where they help. Address the user as "you".'
)
LINE_TOKENS = 4  # at the least, besides an episode's own

Topics = Sequence[Sequence[Episode]]


def last_said(prompt: Prompt) -> str:
    if isinstance(prompt, Conversation):
        return next((m.text for m in reversed(prompt.messages) if m.role == "user"), "")
    return INLINE.sub(r"\1 ", prompt) if isinstance(prompt, str) else ""


def outdated(links: Sequence[Correction]) -> set[int]:
    return {each.earlier for each in links if each.certain}


def with_episodes(
    model: Model,
    resolved: Resolved,
    prompt: Prompt,
    plain: EncodedPrompt,
    recollection: Recollection,
    closing: str,
) -> tuple[EncodedPrompt, list[Episode]]:
    """The prompt with the best episodes that fit beside it and its output, and those episodes."""
    limits, options = model.backend.limits, replace(resolved.prompt, truncate=None)
    room = min(limits.context, limits.cells) - len(plain) - 1
    spare = room - resolved.width * (resolved.merged.max_new_tokens or (room + 1) // 2)
    budget = min(model.settings.memory_recall_tokens, spare)
    longest = min(len(plain) + budget, resolved.prompt.truncate or limits.input_tokens)
    topics, escape = _unknown(prompt, recollection.topics), model.tokenizer.escape
    costs: dict[Episode, int] = {}  # of the chosen ones
    left = longest - len(plain)
    for topic in topics:
        for episode in (each for each in topic if each not in costs):
            cost = len(model.tokenizer.encode(escape(episode.text), False))
            cost += LINE_TOKENS if isinstance(prompt, Conversation) else 1
            if cost > left:
                break
            costs[episode], left = cost, left - cost
    while costs:  # the dates and the template's own tokens are not counted yet
        shown = [[replace(x, text=escape(x.text)) for x in own] for own in _joined(topics, costs)]
        try:
            reminded = _reminded(prompt, shown, recollection.corrections, closing)
            excess = len(encoded := encode(model, reminded, options)) - longest
        except ContextLengthError:
            excess = 1
        if excess <= 0:
            return encoded, [*costs]
        while costs and excess > 0:
            excess -= costs.popitem()[1]
    return plain, []


def _unknown(prompt: Prompt, topics: Topics) -> Topics:
    """The topics without those that the prompt has already, whole."""
    messages = prompt.messages if isinstance(prompt, Conversation) else ()
    known = " ".join(" ".join([each.text for each in messages] or [last_said(prompt)]).split())
    return [topic for topic in topics if any(each.text not in known for each in topic)]


def _joined(topics: Topics, chosen: Collection[Episode]) -> Topics:
    """The chosen episodes, each once. Topics that share one become one, oldest episode first."""
    groups: list[set[Episode]] = []
    for topic in topics:
        own = {each for each in topic if each in chosen}
        first, *others = [each for each in groups if each & own] or [own]
        first.update(own, *others)
        groups = [each for each in groups if each not in others] + [own] * (first is own)
    return [sorted(each, key=lambda episode: episode.id) for each in groups if each]


def _reminded(prompt: Prompt, topics: Topics, links: Sequence[Correction], closing: str) -> Prompt:
    """The prompt with a system message of episodes before its last user turn.

    Small models hardly use what is in the user's own turn. Further up, the episodes would keep
    the turns after them out of the prefix cache.
    """
    if not isinstance(prompt, Conversation):
        return f"{_plain_lines(topics, outdated(links))}\n{prompt}"
    messages, note = [*prompt.messages], f"{_note(topics, links)}\n{closing}"
    last = max(place for place, message in enumerate(messages) if message.role == "user")
    if last and (before := messages[last - 1]).role in ("system", "developer"):
        messages[last - 1] = replace(before, content=f"{before.content}\n\n{note}")
    else:
        messages.insert(last, Message("system", note, {IN_PLACE: True}))
    return Conversation(messages)


def _note(topics: Topics, links: Sequence[Correction]) -> str:
    """Current facts that follow each other share a line, under the date on which they were said."""
    shown = [episode for topic in topics for episode in topic]
    links = [each for each in links if each.earlier in {episode.id for episode in shown}]
    wordings = {each.later: UPDATING for each in links}
    wordings |= {each.later: CORRECTING for each in links if each.certain}
    of_message = {each.message: wordings[each.id] for each in shown if each.id in wordings}
    wordings = {x.id: of_message.get(x.message, SAID) for x in shown} | wordings
    wordings |= dict.fromkeys(outdated(links), OUTDATED)
    lines = []
    for day, of_day in groupby(shown, _day):
        lines.append(f"[{day}]")
        for wording, alike in groupby(of_day, lambda each: wordings[each.id]):
            texts = [each.text for each in alike]
            lines += map(wording.format, texts if wording == OUTDATED else [" ".join(texts)])
    return "\n".join(lines)


def _plain_lines(topics: Topics, past: Collection[int]) -> str:
    """A text goes on from its end, so here the best topic and its newest episode come last."""
    lines = []
    for day, of_day in groupby((each for topic in reversed(topics) for each in topic), _day):
        lines += [f"[{day}]", *("(outdated) " * (x.id in past) + x.text for x in of_day)]
    return "\n".join(lines)


def _day(episode: Episode) -> str:
    return datetime.fromtimestamp(episode.created, timezone.utc).date().isoformat()
