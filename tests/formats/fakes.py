"""Translators that need no model, for whole files."""

from tokenmill.text.segments import Mark


def shouted(segment):
    return [item.upper() if isinstance(item, str) else item for item in segment]


def mirrored(segment):
    """Siblings in reverse order, at every depth: the most that a translator may move them."""
    levels = [[]]
    for item in shouted(segment):
        if isinstance(item, Mark) and item.kind == "open":
            levels.append([item])
        elif isinstance(item, Mark) and item.kind == "close":
            opening, *siblings = levels.pop()
            levels[-1].append([opening, *(x for each in siblings[::-1] for x in each), item])
        else:
            levels[-1].append([item])
    return [item for each in levels[0][::-1] for item in each]


def saying(text):
    return lambda segment: [text]


def through(document, translate=shouted):
    return document.write([translate(each) for each in document.segments])


def shown(segment):
    """A segment with a sign for each mark."""
    signs = {"open": "<", "close": ">", "point": "^", "break": "|"}
    return "".join(
        item if isinstance(item, str) else signs.get(item.kind, f"[{item.text}]")
        for item in segment
    )
