"""The grammar of an object's members, in any order and each at most once.

A rule of llguidance's can take a parameter of 64 bits, and is expanded only for the values that an
output leads to. Here the parameter holds what has been written: as a rule, a bit for each key.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

from .lark import Lark

_BITS = 64


@dataclass(frozen=True, slots=True)
class Member:
    """A declared key and its value."""

    expression: str
    required: bool


@dataclass(frozen=True, slots=True)
class Members:
    """What one object can hold."""

    declared: Sequence[Member]
    others: Sequence[str]  # expressions that stand for many keys, and so can come many times
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Punctuation:
    """The expressions before an object's first member, between two, and at its end."""

    first: str
    separator: str
    end: str


@dataclass(frozen=True, slots=True)
class _Field:
    """Some neighbouring bits of the parameter."""

    start: int
    end: int

    def __bool__(self) -> bool:
        return self.end > self.start

    def __str__(self) -> str:
        return f"[{self.start}:{self.end}]"


class _Parameter:
    """The bits of the parameter, which are handed out in turn."""

    def __init__(self) -> None:
        self.left = _BITS

    def bits(self, count: int) -> _Field:
        """As many of these as there are."""
        start, self.left = _BITS - self.left, max(self.left - count, 0)
        return _Field(start, _BITS - self.left)

    def number(self, most: int) -> _Field:
        return self.bits(most.bit_length())


def members_rule(lark: Lark, members: Members, marks: Punctuation, in_order: bool) -> str:
    """With `in_order`, no key comes before a required one that was declared before it.

    Where the bits run out, further required keys keep their order among themselves. With
    `in_order`, so do optional ones. Without, those can come again, and the reader drops a repeat.
    """
    required = [each.expression for each in members.declared if each.required]
    fewest = max(members.least - len(required), 0)  # these two are of the other members
    most = None if members.most is None else members.most - len(required)
    others = members.others if most != 0 else ()
    ahead = accumulate(int(each.required) for each in members.declared)
    optional = [
        (each.expression, count * in_order)  # with the required keys that must come first
        for each, count in zip(members.declared, ahead, strict=True)
        if not each.required and most != 0
    ]
    if not (required or optional or others):
        return marks.end

    parameter = _Parameter()
    count = parameter.number(max(fewest, most or 0))
    needed = len(optional) + (len(required).bit_length() if in_order else len(required))
    # For optional keys without a bit: which came last, or else how many have come.
    late = parameter.number(2 * len(optional) * (needed > parameter.left))
    # For required keys without one: how many have come.
    turn = parameter.number(len(required) * (in_order or len(required) > parameter.left))
    required_bits = parameter.bits(len(required) * (not in_order))
    optional_bits = parameter.bits(len(optional))

    member, rest = lark.reserve(), lark.reserve()
    counted = _changing(lark, rest, f"incr({count})") if count else rest
    has_room = [f"lt({count}, {most})"] if most else []
    choices, turns, most_late = [], 0, 0
    for bit, expression in enumerate(required, required_bits.start):
        if bit < required_bits.end:
            choices.append(f"{expression} {rest}::set_bit({bit}) %if bit_clear({bit})")
        else:
            choices.append(f"{expression} {rest}::incr({turn}) %if eq({turn}, {turns})")
            turns += 1
    for bit, (expression, first) in enumerate(optional, optional_bits.start):
        if bit < optional_bits.end:
            then, is_new = f"{counted}::set_bit({bit})", f"bit_clear({bit})"
        elif in_order:
            most_late += 1
            placed = _changing(lark, counted, f"bit_or({most_late << late.start:#x})")
            kept = (1 << _BITS) - 1 - (1 << late.end) + (1 << late.start)
            then, is_new = f"{placed}::bit_and({kept:#x})", f"lt({late}, {most_late})"
        else:  # with a limit, since a model that may repeat itself often never stops
            most_late = 2 * len(optional)
            then, is_new = f"{counted}::incr({late})", f"lt({late}, {most_late})"
        is_due = [f"ge({turn}, {first})"] * bool(first)
        choices.append(f"{expression} {then}{_only_if([is_new, *is_due, *has_room])}")
    complete = [f"is_ones({required_bits})"] * bool(required_bits)
    complete += [f"eq({turn}, {turns})"] * bool(turns)
    choices += [f"{e} {counted}::_{_only_if(has_room + complete * in_order)}" for e in others]
    lark.define(f"{member}::_", choices)

    # A separator needs a member that can follow it.
    unused = [f"not(is_ones({optional_bits}))"] * bool(optional_bits)
    unused += [f"lt({late}, {most_late})"] * bool(most_late) + ["true"] * bool(others)
    reasons = [f"not({each})" for each in complete]
    reasons += [_joined("and", [_joined("or", unused), *has_room])] if unused else []
    more = f"{marks.separator} {member}::_ %if {_joined('or', reasons)}"
    enough = [f"ge({count}, {fewest})"] * bool(fewest)
    lark.define(f"{rest}::_", [more, marks.end + _only_if(complete + enough)])
    return lark.rule([f"{marks.first} {member}::0", *[marks.end] * (not (required or fewest))])


def _changing(lark: Lark, rule: str, change: str) -> str:
    """A rule that changes its parameter, and is then another."""
    name = lark.reserve()
    # Without a condition, llguidance takes it for an alias, and loses the change.
    lark.define(f"{name}::_", [f"{rule}::{change} %if ge(_, 0)"])
    return name


def _only_if(conditions: Sequence[str]) -> str:
    return f" %if {_joined('and', conditions)}" if conditions else ""


def _joined(operator: str, conditions: Iterable[str]) -> str:
    return reduce(lambda one, other: f"{operator}({one}, {other})", conditions)
