"""A picture as a caller gives it, and as a person would see it. Only its reading needs Pillow."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from .errors import PictureError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow opens dozens more, some by running other programs or with sizes that no header bounds.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
THINNEST = 200  # times as long as it is wide
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_ORIENTATION = 0x0112  # EXIF's tag
# By that tag, the `Image.Transpose` that makes a picture upright. From 5 on, the sides swap.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


class Picture:
    """A `data:` URL, or from a program also a path or a PIL image. Nothing is read yet.

    A string is never a path or an address, since it may have come from anyone.
    """

    def __init__(self, source: Any, low_detail: bool = False) -> None:
        if is_image(source):
            with _as_damage():
                source = source.copy()  # its owner may go on to change it, or to close it
        self._source, self.low_detail = source, low_detail
        self._file: PictureFile | None = None

    def open(self, most_bytes: int, most_pixels: int) -> PictureFile:
        """Read the header and check the limits. No pixel is decoded."""
        if not self._file:
            source = self._source
            data = source if is_image(source) else _bytes_of(source, most_bytes)
            self._file = _examined(data, most_pixels)
        return self._file


@dataclass(frozen=True, slots=True)
class PictureFile:
    """A picture that is within the limits."""

    data: bytes | Image
    digest: bytes
    height: int  # once it is upright
    width: int
    orientation: int

    def decode(self) -> Image:
        """Its first frame, upright, in 8-bit RGB and on white."""
        from PIL.Image import Transpose

        with _as_damage():
            image = _as_rgb(_opened(self.data))
        turn = _TURNS.get(self.orientation)
        return image.transpose(Transpose[turn]) if turn else image


def is_image(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def _bytes_of(source: str | os.PathLike[str], most: int) -> bytes:
    too_long = f"it must have at most {most} bytes (MAX_PICTURE_BYTES)"
    if isinstance(source, str):
        if not _DATA_URL.match(source[:300]):
            raise PictureError(
                "this server fetches no address and opens no file; send the picture as a `data:` "
                "URL, as in data:image/png;base64,… (Python's `LLM` also takes a pathlib.Path)"
            )
        encoded = source.partition(",")[2]
        if len(encoded) > 2 * most + 8:
            raise PictureError(too_long)
        try:  # it may be in lines or escaped, and lack its padding
            data = base64.b64decode(f"{unquote(encoded)}==", "-_")
        except ValueError:
            raise PictureError("its `data:` URL is not valid base64") from None
    else:
        try:
            with Path(source).open("rb") as file:
                data = file.read(most + 1)
        except (OSError, ValueError) as error:
            raise PictureError(f"its file cannot be read: {error}") from None
    if len(data) > most:
        raise PictureError(too_long)
    return data


def _examined(data: bytes | Image, most_pixels: int) -> PictureFile:
    from PIL import Image

    too_large = f"it must have at most {most_pixels} pixels (MAX_PICTURE_PIXELS)"
    with _as_damage():
        try:
            image = _opened(data)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise PictureError(too_large) from None
    width, height = image.size
    if width * height > most_pixels:
        raise PictureError(f"{too_large}, got {width} x {height}")
    if not 0 < max(width, height) <= THINNEST * min(width, height):
        raise PictureError(
            f"one side must be at most {THINNEST} times the other, got {width} x {height}"
        )
    orientation = 1
    with suppress(Exception):  # a viewer shows a picture whose tags are damaged
        # PNG's own method would decode all of it, in search of tags after the pixels.
        orientation = int(Image.Image.getexif(image).get(_ORIENTATION, 1))
    if 5 <= orientation <= 8:
        width, height = height, width
    if isinstance(data, bytes):
        return PictureFile(data, hashlib.sha256(data).digest(), height, width, orientation)
    with _as_damage():
        image = _as_rgb(image)
    digest = hashlib.sha256(repr((image.size, orientation)).encode() + image.tobytes()).digest()
    return PictureFile(image, digest, height, width, orientation)


def _opened(data: bytes | Image) -> Image:
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=FORMATS) if isinstance(data, bytes) else data


def _as_rgb(image: Image) -> Image:
    from PIL import Image, ImageCms

    image.load()
    if image.mode in ("I", "F"):
        raise PictureError(f"mode {image.mode} does not say which value is white; convert it to L")
    if image.mode.startswith("I;16"):  # `convert` would clip these, to white
        levels = np.asarray(image)
        hidden = levels == image.info.get("transparency")
        image = Image.fromarray(np.where(hidden, 255, levels >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # inks differ far more than screens do
            screen = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _as_damage() -> Iterator[None]:
    """Pillow's decoders raise errors of many classes."""
    from PIL import UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        kinds = "JPEG, PNG, WebP, GIF or BMP"
        raise PictureError(f"it is damaged, or not {kinds}; convert it to PNG or JPEG") from None
    except (PictureError, MemoryError):
        raise
    except Exception as error:
        raise PictureError(f"it is damaged: {str(error)[:200]}") from None
