"""Pictures as people save them, and as attackers would."""

import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from tests.pictures.models import data_url, picture, saved
from tokenmill.errors import PictureError
from tokenmill.pictures import Picture

CLEAN = picture(5)
GREY = CLEAN.convert("L")


def seen(source, most_bytes=10**6, most_pixels=10**6):
    source = data_url(source) if isinstance(source, bytes) else source
    file = Picture(source).open(most_bytes, most_pixels)
    image = file.decode()
    assert (image.mode, image.size) == ("RGB", (file.width, file.height))
    return np.asarray(image).astype(int)


def difference(source, expected):
    return np.abs(seen(source) - np.asarray(expected.convert("RGB"))).mean()


def png_of(width, height):
    """A black file of that size, made without holding its pixels."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    packer, row = zlib.compressobj(1), bytes(1 + -(-width // 8))
    pixels = b"".join(packer.compress(row) for _ in range(height)) + packer.flush()
    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", pixels), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_upright_by_its_tag(kind, orientation):
    pixels = np.asarray(CLEAN)  # as EXIF defines it: where the stored first row and column belong
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
    stored = Image.fromarray(pixels.swapaxes(0, 1) if orientation > 4 else pixels)
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(stored, kind, exif=exif, quality=98, subsampling=0, lossless=True)
    assert difference(data, CLEAN) < 2
    assert difference(Image.open(io.BytesIO(data)), CLEAN) < 2


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(CLEAN.convert("CMYK"), "JPEG", quality=98), CLEAN),
        (saved(CLEAN.convert("CMYK"), "JPEG", quality=98, icc_profile=b"damaged"), CLEAN),
        (saved(CLEAN, "JPEG", quality=98, subsampling=0, progressive=True), CLEAN),
        (saved(CLEAN, "JPEG", quality=98, subsampling=0, exif=b"Exif\0\0damaged"), CLEAN),
        (
            saved(CLEAN, "MPO", quality=100, save_all=True, append_images=[GREY]),
            CLEAN,
        ),
        (saved(CLEAN, "WEBP", lossless=True), CLEAN),
        (saved(CLEAN, "BMP"), CLEAN),
        (saved(GREY, "JPEG", quality=98), GREY),
        (saved(GREY, "GIF", save_all=True, append_images=[picture(6)]), GREY),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (saved(GREY.convert("1")), GREY.convert("1")),
    ],
    ids=lambda each: "" if isinstance(each, bytes) else each.mode,
)
def test_each_kind_of_file_gives_its_colours(data, expected):
    assert difference(data, expected) < 3


def test_what_is_transparent_is_white():
    """Black letters on nothing are black all over, to a reader that drops the alpha."""
    ink = np.eye(20, dtype=np.uint8)
    black, alpha = Image.new("L", (20, 20)), Image.fromarray(ink * 255)
    indexed = Image.fromarray(ink).convert("P")
    indexed.putpalette([0] * 6)
    for data in (
        saved(Image.merge("RGBA", [black, black, black, alpha])),
        saved(Image.merge("RGBA", [black, black, black, alpha]), "WEBP", lossless=True),
        saved(Image.merge("LA", [black, alpha])),
        saved(indexed, transparency=0),
        saved(indexed, "GIF", transparency=0, optimize=False),
        saved(Image.fromarray(1 - ink), transparency=1),
        saved(Image.fromarray((1 - ink).astype(np.uint16) * 9), transparency=9),
    ):
        assert difference(data, Image.fromarray(255 - ink * 255)) == 0


def test_base64_as_programs_write_it():
    head, _, text = data_url(saved(CLEAN) + b"\0" * (1 - len(saved(CLEAN)) % 3 + 3)).partition(",")
    assert text.endswith("=")
    for url in (
        f"{head},{text.rstrip('=')}",
        f"{head}," + "\r\n".join(text[n : n + 76] for n in range(0, len(text), 76)),
        f"{head},{text.replace('+', '-').replace('/', '_')}",
        f"{head},{quote(text, safe='')}",
        f"DATA:application/octet-stream;name=a.jpg;base64,{text}",
    ):
        assert difference(url, CLEAN) == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "damaged"),
        (saved(CLEAN)[:-400], "damaged"),
        (saved(CLEAN, "JPEG")[:-100], "damaged"),
        (saved(CLEAN, "WEBP")[:-100], "damaged"),
        (saved(CLEAN, "EPS"), "not JPEG, PNG, WebP, GIF or BMP"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not JPEG"),
        (saved(picture(0, (201, 1))), "at most 200 times the other, got 201 x 1"),
        (png_of(1001, 1000), r"1000000 pixels \(MAX_PICTURE_PIXELS\), got 1001 x 1000"),
        (saved(CLEAN) + bytes(10**6), r"1000000 bytes \(MAX_PICTURE_BYTES\)"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png;base64," + " " * 3 * 10**6, "MAX_PICTURE_BYTES"),
        (GREY.convert("F"), "mode F"),
        (Path("/dev/zero"), "MAX_PICTURE_BYTES"),
        (Path("no such file.png"), "cannot be read"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_a_bad_picture_is_refused_with_its_cause(source, message):
    with pytest.raises(PictureError, match=message):
        seen(source)


_UNDER_A_CAP = """
import resource, sys, psutil, PIL.Image
from pathlib import Path
from tokenmill.errors import PictureError
from tokenmill.pictures import Picture
from tokenmill.settings import Settings
PIL.Image.init()
PIL.Image.MAX_IMAGE_PIXELS = None  # as a program around ours may have it
settings, cap = Settings(), psutil.Process().memory_info().vms + (50 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        Picture(Path(path)).open(settings.max_picture_bytes, settings.max_picture_pixels).decode()
    except PictureError as error:
        print(error)
"""


def test_a_billion_pixels_are_refused_under_a_cap_on_memory(tmp_path):
    side = 32_000
    jpeg, gif, bmp = (bytearray(saved(CLEAN, kind)) for kind in ("JPEG", "GIF", "BMP"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into("<HH", gif, 6, side, side)
    struct.pack_into("<ii", bmp, 18, side, side)
    for number, data in enumerate([png_of(side, side), jpeg, gif, bmp]):
        (tmp_path / str(number)).write_bytes(data)
    command = [sys.executable, "-c", _UNDER_A_CAP, *tmp_path.iterdir()]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert said.count("(MAX_PICTURE_PIXELS), got 32000 x 32000") == 4
