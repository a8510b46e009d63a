"""Recalled episodes in a prompt: which fit, and where and how they are shown."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from itertools import groupby

from ..errors import ContextLengthError
from ..service.calls import Prompt
from ..service.model import Model
from ..service.prompts import EncodedPrompt, encode
from ..service.resolve import Resolved
from ..text.chat import IN_PLACE, Conversation, Message
from .episodes import Episode

Topics = Sequence[Sequence[Episode]]  # the best first, and the best of each first

LINE = 'The user said{date}: "{text}"'
CLOSING = "Answer the user's question using this information."
LINE_TOKENS = 4  # at the least, besides an episode's own


def last_said(prompt: Prompt) -> str:
    if isinstance(prompt, Conversation):
        return next((m.content for m in reversed(prompt.messages) if m.role == "user"), "")
    return prompt if isinstance(prompt, str) else ""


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
    known = " ".join(" ".join([each.content for each in messages] or [last_said(prompt)]).split())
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
