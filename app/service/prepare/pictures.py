"""The pictures of a prompt: their limits, their text, and the places of their vectors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from ...contracts import Ints
from ...errors import PictureError, StartupError
from ...pictures import Picture, PictureFile
from ..model import Model

if TYPE_CHECKING:
    from ...models.vision import Fit, Vision

LOW_DETAIL_TOKENS = 256
# Markdown's way to put a picture in a text, and so TGI's. SVG is text, and stays so.
INLINE = re.compile(r"!\[([^\[\]]{0,500})\]\((data:(?!image/svg)[^,()]{0,200};base64,[^()]*)\)")


@dataclass(frozen=True, slots=True)
class PromptPicture:
    """One picture of a prompt, before it is decoded."""

    number: int  # from 1, in the order in which the caller gave them
    file: PictureFile
    fit: Fit
    places: Ints | None = None  # of its vectors, among the prompt's ids


def vision_of(model: Model, pictures: int) -> Vision:
    """The model's eyes, or an error if it cannot be shown so many pictures."""
    if not model.vision:
        raise PictureError(model.backend.why_blind)
    if pictures > (most := model.settings.max_pictures):
        raise PictureError(f"a prompt can have {most} pictures (MAX_PICTURES), got {pictures}")
    return model.vision


@contextmanager
def said_of(number: int) -> Iterator[None]:
    try:
        yield
    except PictureError as error:
        raise PictureError(f"picture {number}: {error}") from None
    except StartupError as error:
        raise PictureError(f"this model cannot read pictures: {error}") from error


def inline_pictures(model: Model, text: str) -> tuple[str, list[Picture], list[str]]:
    """A plain text with the model's markup in place of each picture, those, and warnings.

    What is not read as a picture is no error, since Markdown has the same form.
    """
    urls, warnings = [url for _, url in INLINE.findall(text)], []
    if urls and not model.vision:
        return text, [], [f"A picture was read as text: {model.backend.why_blind}."]
    if model.vision and "![](http" in text:
        warnings.append("A picture's address was read as text; send a `data:` URL in its place.")
    markup = vision_of(model, len(urls)).markup if urls else ""
    return INLINE.sub(lambda found: markup + found[1], text), [*map(Picture, urls)], warnings


def with_pictures(
    model: Model, text: str, given: Sequence[Picture], order: Sequence[int]
) -> tuple[str, list[PromptPicture]]:
    """Replace each placeholder by its picture's tokens. `order` has their places in `given`."""
    if not given:
        return text, []
    vision, settings, pictures = vision_of(model, len(given)), model.settings, []
    assert model.backend.tower
    for place in order:
        most = model.backend.tower.most_tokens
        most = min(most, LOW_DETAIL_TOKENS) if given[place].low_detail else most
        with said_of(place + 1):
            file = given[place].open(settings.max_picture_bytes, settings.max_picture_pixels)
            fit = vision.fit(file.height, file.width, most)
        pictures.append(PromptPicture(place + 1, file, fit))
    first, *rest = text.split(vision.placeholder)
    if len(rest) != len(pictures) or vision.spell(vision.token) in "".join([first, *rest]):
        marker = vision.spell(vision.token) if len(rest) == len(pictures) else vision.placeholder
        raise PictureError(f"remove {marker} from the text; the server adds it for each picture")
    parts = (each.fit.text + after for each, after in zip(pictures, rest, strict=True))
    return "".join([first, *parts]), pictures


def whole_pictures(
    ids: list[int], pictures: Sequence[PromptPicture], token: int, keep_start: bool
) -> tuple[list[int], Sequence[PromptPicture]]:
    """What truncation has left, without the rest of a picture that it cut."""
    step = 1 if keep_start else -1
    ids, pictures = ids[::step], pictures[::step]
    if keep_start and ids[-1] == token:  # the last token must be one whose logits can be read
        ids = ids[:-1]
    places = [place for place, each in enumerate(ids) if each == token]
    ends = [0, *(n for n in accumulate(x.fit.vectors for x in pictures) if n <= len(places))]
    if ends[-1] < len(places):
        ids = ids[: places[ends[-1]]]
    return ids[::step], pictures[: len(ends) - 1][::step]


def placed(ids: list[int], pictures: Sequence[PromptPicture], token: int) -> list[PromptPicture]:
    places = np.flatnonzero(np.array(ids) == token).astype(np.int32)
    edges = [0, *accumulate(each.fit.vectors for each in pictures)]
    if edges[-1] != len(places):
        raise PictureError("this model's tokenizer lacks the tokens for pictures")
    if ids[-1:] == [token]:
        raise PictureError("a prompt must go on after its last picture")
    parts = (places[start:end] for start, end in pairwise(edges))
    return [replace(each, places=own) for each, own in zip(pictures, parts, strict=True)]
