"""The probes for the tokens that end a turn or shape a reply, which configs often fail to name."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..grammar.lark import TAG
from ..text.tokenizer import any_of
from .formats import PYTHONIC
from .history import Turn
from .probe import probe_channels, probe_reasoning
from .samples import ANSWERED, ARGUMENTS, ASKED, NAMES, THOUGHT, TOOLS, calling, written

_SPELLED = r"<[^<>\s]{1,40}>"


@dataclass(frozen=True, slots=True)
class Markers:
    """The tokens that are not plain text."""

    ends: frozenset[int]
    end_text: str  # of a marker that ends a turn, and that the vocabulary has no token for
    of_channels: frozenset[int]  # which a GGUF file may not mark as special
    tags: Sequence[str]  # that a model may write, though its template does not


@dataclass(frozen=True, slots=True)
class TurnEnd:
    """What ends a turn besides the named end tokens. By default, nothing."""

    token: int | None = None
    text: str = ""  # of a marker that the vocabulary has no token for


def probe_markers(pretrained: Any, named: Collection[int]) -> Markers:
    """`named` has the end tokens that the checkpoint names."""
    added, ends = pretrained.get_added_vocab(), set(named)
    reasoning = probe_reasoning(pretrained)
    thinking = TAG.findall(reasoning.opening + reasoning.closing) if reasoning else []
    structure = thinking if reasoning and reasoning.is_channel else []
    if channels := probe_channels(pretrained):
        structure = channels.tags
        ends.discard(added[channels.end])  # it would end a reply before its answer
    marker = turn_end(pretrained, ends)
    ends |= {marker.token} if marker.token is not None else set()
    return Markers(
        frozenset(ends | _call_end(pretrained, ends)),
        marker.text,
        frozenset(added[tag] for tag in structure if tag in added),
        [*thinking, *TAG.findall(PYTHONIC.opening + PYTHONIC.closing)],
    )


def turn_end(pretrained: Any, named: Collection[int]) -> TurnEnd:
    """Find the marker in what the template writes after a reply."""
    added = [text for text in pretrained.get_added_vocab() if re.match(r"[^\w\s]\S", text)]
    marker = f"{any_of(added)}|{_SPELLED}"

    def markers_after(label: str, *turns: Turn) -> list[str]:
        run = re.match(rf"(?:\s*(?:{marker}))*", written(pretrained, *turns).partition(label)[2])
        return re.findall(marker, run[0]) if run else []

    # The last turn counts first, since an earlier one may end otherwise. Some templates leave the
    # last open, or end a turn only by starting the next.
    run = markers_after("¤", ASKED, ANSWERED) or markers_after("¤", ASKED, ANSWERED, ASKED)[:1]
    # One that also closes the reasoning would end a turn before its answer.
    reasoned = written(pretrained, ASKED, ANSWERED | THOUGHT)
    run = [text for text in run if text not in reasoned.partition("¶")[2].rpartition("¤")[0]]
    # What also ends the user's turn ends any. A marker before that closes only the answer.
    run = [text for text in markers_after("§", ASKED, ANSWERED)[:1] if text in run] or run
    vocabulary = pretrained.get_vocab()
    if not run or any(vocabulary.get(text) in named for text in run):
        return TurnEnd()
    text = next((each for each in run if each in added), run[0])
    is_token = vocabulary.get(text) in pretrained.encode(text, add_special_tokens=False)
    return TurnEnd(vocabulary[text]) if is_token else TurnEnd(text=text)


def _call_end(pretrained: Any, ends: Collection[int]) -> set[int]:
    """The token that ends a turn of calls, where that is not the one that ends an answer."""
    added = pretrained.get_added_vocab()

    def tokens_after(label: str, reply: Turn) -> list[int]:
        text = written(pretrained, ASKED, reply, tools=TOOLS).partition("§")[2].partition(label)[2]
        return [added[tag] for tag in TAG.findall(text) if tag in added]

    one, two = (tokens_after(NAMES[0], calling([ARGUMENTS] * count)) for count in (1, 2))
    if not one or {*one} & {*ends} or not {*tokens_after("¤", ANSWERED)} & {*ends}:
        return set()
    return {one[-1]} if two.count(one[-1]) == 1 else set()  # or else it closes each call
