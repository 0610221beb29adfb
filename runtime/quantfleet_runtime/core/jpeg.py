"""Ordinary JPEGs, decoded at a half, a quarter or an eighth of their size by libjpeg-turbo.

It refuses nothing. Whatever is unusual or damaged is left to `decode_image`, which alone has that say.
"""

import io
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags
from PIL.JpegImagePlugin import JpegImageFile

from quantfleet_runtime.core.images import MAX_PIXELS

_REDUCTIONS = (8, 4, 2)
"""The decoder knows every eighth, but the others take longer than the whole picture."""
_TURNS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
"""By EXIF orientation: whether the axes swap, and then whether left and right do, and top and bottom."""
_UPRIGHT = (False, False, False)
_PLAIN_SEGMENTS = {bytes((0xFF, kind)) for kind in b"\xc0\xc2\xc4\xdb\xdd\xe0\xe2\xee\xfe"}
"""Frames, tables, the restart interval, JFIF, ICC, Adobe's and comments. EXIF and XMP are in none of them."""
_START_OF_SCAN = b"\xff\xda"


class Reduced(NamedTuple):
    pixels: NDArray[np.uint8]
    """Upright, in RGB."""
    origin: tuple[float, float]
    extent: tuple[float, float]
    """Where the picture lies among them, across and down. The decoder rounds its size up."""


@dataclass(frozen=True)
class Jpeg:
    data: bytes
    size: tuple[int, int]
    """Width and height, when upright."""
    turn: tuple[bool, bool, bool]

    def decode(self, at_least: tuple[int, int]) -> Reduced | None:
        """None if the decoder has any complaint."""
        (width, height), (swapped, mirrored, flipped) = self.size, self.turn
        spare = min(width / at_least[0], height / at_least[1])
        by = next((reduction for reduction in _REDUCTIONS if reduction <= spare), 1)
        across, down = -(-width // by), -(-height // by)
        stored = (across, down) if swapped else (down, across)
        try:
            pixels = simplejpeg.decode_jpeg(self.data, min_height=stored[0], min_width=stored[1], strict=True)
        except ValueError:
            return None
        if pixels.shape[:2] != stored or max(self.size) < 8:  # Several scales give so small a size.
            return None
        pixels = pixels.swapaxes(0, 1) if swapped else pixels
        pixels = pixels[:: -1 if flipped else 1, :: -1 if mirrored else 1]
        origin = (mirrored * (across - width / by), flipped * (down - height / by))
        return Reduced(pixels, origin, (width / by, height / by))


def read_jpeg(data: bytes) -> Jpeg | None:
    """From its header alone. None for another format, for CMYK, and for a picture over the limit."""
    if (size := stored_size(data)) is None or size[0] * size[1] > MAX_PIXELS:
        return None
    turn = _UPRIGHT
    if _may_be_turned(data):
        try:
            image = JpegImageFile(io.BytesIO(data))
        except Exception:  # Damaged headers fail in many ways.
            return None
        with suppress(Exception):  # So does damaged EXIF, and such a photo is shown all the same.
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1), _UPRIGHT)
    return Jpeg(data, (size[1], size[0]) if turn[0] else size, turn)


def stored_size(data: bytes) -> tuple[int, int] | None:
    """Width and height of an RGB or grey JPEG, in a few microseconds."""
    try:
        height, width, colors, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for.
        return None
    return (width, height) if colors in ("YCbCr", "RGB", "Gray") and width and height else None


def _may_be_turned(data: bytes) -> bool:
    """Unless plain segments lead up to the pixels. Pillow takes much longer to say the same."""
    at = 2
    while (marker := data[at : at + 2]) in _PLAIN_SEGMENTS:
        at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    return marker != _START_OF_SCAN
