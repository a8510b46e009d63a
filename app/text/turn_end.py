"""The marker that a chat template ends the assistant's turn with, which a config may not name."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from .patterns import any_of

_SPELLED = r"<[^<>\s]{1,40}>"
_ASKED = {"role": "user", "content": "§"}
_ANSWERED = {"role": "assistant", "content": "¤"}
_REASONED = _ANSWERED | {"reasoning_content": "¶", "thinking": "¶"}


@dataclass(frozen=True, slots=True)
class TurnEnd:
    """What ends a turn besides the named end tokens. By default, nothing."""

    token: int | None = None
    text: str = ""  # of a marker that the vocabulary has no token for


def turn_end(pretrained: Any, named: Collection[int]) -> TurnEnd:
    """Find the marker in what the template writes after a reply."""
    added = [text for text in pretrained.get_added_vocab() if re.match(r"[^\w\s]\S", text)]
    marker = f"{any_of(added)}|{_SPELLED}"

    def markers_after(label: str, *messages: dict[str, str]) -> list[str]:
        run = re.match(rf"(?:\s*(?:{marker}))*", _text_after(label, pretrained, messages))
        return re.findall(marker, run[0]) if run else []

    # The last turn counts first, since an earlier one may end otherwise. Some templates leave the
    # last open, or end a turn only by starting the next.
    run = markers_after("¤", _ASKED, _ANSWERED) or markers_after("¤", _ASKED, _ANSWERED, _ASKED)[:1]
    # One that also closes the reasoning would end a turn before its answer.
    within_turn = _text_after("¶", pretrained, [_ASKED, _REASONED]).rpartition("¤")[0]
    run = [text for text in run if text not in within_turn]
    # What also ends the user's turn ends any. A marker before that closes only the answer.
    run = [text for text in markers_after("§", _ASKED, _ANSWERED)[:1] if text in run] or run
    vocabulary = pretrained.get_vocab()
    if not run or any(vocabulary.get(text) in named for text in run):
        return TurnEnd()
    text = next((each for each in run if each in added), run[0])
    is_token = vocabulary.get(text) in pretrained.encode(text, add_special_tokens=False)
    return TurnEnd(vocabulary[text]) if is_token else TurnEnd(text=text)


def _text_after(label: str, pretrained: Any, messages: Sequence[dict[str, str]]) -> str:
    try:
        text = str(pretrained.apply_chat_template(list(messages), tokenize=False))
    except Exception:  # there is no template, or it raises, which can be anything
        return ""
    return text.partition(label)[2]
