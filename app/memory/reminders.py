"""Recalled episodes in a prompt: which fit, and where they go."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from itertools import groupby

from ..errors import ContextLengthError
from ..service.calls import Prompt
from ..service.model import Model
from ..service.prompts import EncodedPrompt, encode
from ..service.resolve import Resolved
from ..text.chat import Conversation, Message
from .episodes import Episode

HEADING = "The user said earlier:"
SURE_MATCHES = 3


def last_said(prompt: Prompt) -> str:
    if isinstance(prompt, Conversation):
        return next((m.content for m in reversed(prompt.messages) if m.role == "user"), "")
    return prompt if isinstance(prompt, str) else ""


def with_episodes(
    model: Model,
    resolved: Resolved,
    prompt: Prompt,
    plain: EncodedPrompt,
    ranked: Sequence[Episode],
) -> tuple[EncodedPrompt, list[Episode]]:
    """The prompt with the best episodes that fit beside it and its output, and those episodes."""
    limits, options = model.backend.limits, replace(resolved.prompt, truncate=None)
    room = min(limits.context, limits.cells) - len(plain) - 1
    spare = room - resolved.width * (resolved.merged.max_new_tokens or (room + 1) // 2)
    budget = min(model.settings.memory_recall_tokens, spare)
    longest = min(len(plain) + budget, resolved.prompt.truncate or limits.input_tokens)
    chosen, left = [], longest - len(plain)
    for episode in _unknown(prompt, ranked):
        escaped = replace(episode, text=model.tokenizer.escape(episode.text))
        if (cost := len(model.tokenizer.encode(escaped.text, False)) + 1) <= left:
            chosen.append((episode, escaped, cost))
            left -= cost
    while chosen:  # the heading, the dates and the template's own tokens are not counted yet
        try:
            encoded = encode(model, _reminded(prompt, [each for _, each, _ in chosen]), options)
            excess = len(encoded) - longest
        except ContextLengthError:
            excess = 1
        if excess <= 0:
            return encoded, [episode for episode, _, _ in chosen]
        while chosen and excess > 0:
            excess -= chosen.pop()[2]
    return plain, []


def _unknown(prompt: Prompt, ranked: Sequence[Episode]) -> list[Episode]:
    """Those that the prompt lacks, and those of its own that may correct one of them."""
    messages = prompt.messages if isinstance(prompt, Conversation) else ()
    known = " ".join(" ".join([each.content for each in messages] or [last_said(prompt)]).split())
    said, unknown = " ".join(last_said(prompt).split()), [x for x in ranked if x.text not in known]
    oldest = min((each.id for each in unknown[:SURE_MATCHES]), default=float("inf"))
    return [
        each
        for place, each in enumerate(ranked)
        if each in unknown or (place < SURE_MATCHES and each.id > oldest and each.text not in said)
    ]


def _reminded(prompt: Prompt, episodes: Sequence[Episode]) -> Prompt:
    """The prompt with a system message of episodes before its last user turn.

    Small models hardly use what is in the user's own turn. Further up, the episodes would keep
    the turns after them out of the prefix cache.
    """
    lines = _lines(episodes)
    if not isinstance(prompt, Conversation):
        return f"{lines}\n{prompt}"
    messages, note = [*prompt.messages], f"{HEADING}\n{lines}"
    last = max(place for place, message in enumerate(messages) if message.role == "user")
    if last and (before := messages[last - 1]).role in ("system", "developer"):
        messages[last - 1] = replace(before, content=f"{before.content}\n\n{note}")
    else:
        messages.insert(last, Message("system", note))
    return Conversation(messages)


def _lines(episodes: Sequence[Episode]) -> str:
    """The episodes from the oldest on, under their dates."""
    lines = []
    for day, group in groupby(sorted(episodes, key=lambda each: each.id), key=_day):
        lines += [f"[{day}]", *(each.text for each in group)]
    return "\n".join(lines)


def _day(episode: Episode) -> str:
    return datetime.fromtimestamp(episode.created, timezone.utc).date().isoformat()
