"""The pairing of tools' results with their calls. Most templates show no ids, only an order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import InvalidRequestError
from ..tokenizer import unescaped

Turn = dict[str, Any]  # a message, as a chat template takes it


@dataclass(slots=True)
class _Round:
    """A turn, with the results of its calls."""

    turn: Turn
    results: dict[int, list[Turn]] = field(default_factory=dict)  # by the call's place
    unmatched: list[Turn] = field(default_factory=list)  # that follow it, and name no call

    def turns(self) -> list[Turn]:
        if not (calls := self.turn.get("tool_calls")):
            return [self.turn, *self.unmatched]
        waiting = {place: call for place, call in enumerate(calls) if place not in self.results}
        spare = self.unmatched[len(waiting) :]
        for result in self.unmatched[: len(waiting)]:
            if result.get("tool_call_id") and len(calls) > 1 and all(c.get("id") for c in calls):
                raise InvalidRequestError.about(
                    "{inputs} has a result whose `tool_call_id`, {id!r}, is that of no call",
                    id=unescaped(result["tool_call_id"])[:64],
                )
            # With no id, it answers the first call of its name, or else the first.
            named = (p for p, c in waiting.items() if c["function"]["name"] == result.get("name"))
            place = next(named, min(waiting))
            self.results[place] = [result]
            del waiting[place]
        answered = sorted(self.results)
        # Calls with no result go last, where they shift no other's.
        ordered = [*(calls[place] for place in answered), *waiting.values()]
        results = [_as_one(self.results[place], calls[place]) for place in answered]
        return [self.turn | {"tool_calls": ordered}, *results, *spare]


def paired(turns: Sequence[Turn]) -> list[Turn]:
    """The turns, with those results after each that answer its calls, one each and in order."""
    rounds: list[_Round] = []
    leading: list[Turn] = []
    # Some clients number their calls afresh in each turn, or give all of them one id.
    places: dict[str, tuple[_Round, list[int]]] = {}
    for turn in turns:
        if turn["role"] != "tool":
            rounds.append(own := _Round(turn))
            by_id: dict[str, list[int]] = {}
            for place, call in enumerate(turn.get("tool_calls", ())):
                by_id.setdefault(call.get("id"), []).append(place)
            places |= {key: (own, found) for key, found in by_id.items() if key}
        elif turn.get("tool_call_id") in places:
            own, found = places[turn["tool_call_id"]]
            own.results.setdefault(found.pop(0) if found[1:] else found[0], []).append(turn)
        else:
            (rounds[-1].unmatched if rounds else leading).append(turn)
    return [*leading, *(turn for each in rounds for turn in each.turns())]


def _as_one(results: Sequence[Turn], call: Turn) -> Turn:
    content = "\n".join(result["content"] for result in results)
    return (
        results[0] | {"content": content} | ({"tool_call_id": call["id"]} if "id" in call else {})
    )
