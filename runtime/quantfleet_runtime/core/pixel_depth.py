"""Pictures of more than 8 bits a sample into 8, by what their files declare.

Stretching each picture to its own brightest pixel would show a model a dark scene as a bright one. So
the pixels decide only for 32-bit files, whose samples fix no range, and then a build is told of the guess.
"""

import re
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

_MAX_SAMPLE_VALUE, _S_MAX_SAMPLE_VALUE = 281, 341
_SIGNED, _WHITE_IS_ZERO = 2, 0
_USUAL_WHITES = (1, 2**8 - 1, 2**16 - 1)
_OVERSHOOT = 2
"""How far above white a pixel may lie, as after resampling, before the next usual range is taken."""
_DARK = 1 / 4
"""Of white. No pixel of a 14-bit picture in a 16-bit file is as bright."""


class Doubt(Enum):
    """Why a picture may not look as it was meant to. Each value continues "3 pictures ..."."""

    DARK = (
        "use under a quarter of the range that their files declare, as 12-bit pixels in a 16-bit file do, "
        "and reach the model nearly black"
    )
    GUESSED = "have 32-bit pixels with no declared range, so white was guessed from each one's brightest"
    NEGATIVE = "have negative or missing pixels, which reach the model as black"

    def warning(self, count: int, example: str) -> str:
        return (
            f"{count} of the sampled pictures {self.value} ({example}); unless that is meant, save them, "
            "and those that you send to the server, with 8 bits or scaled to the whole of 16"
        )


def to_eight_bits(image: Image.Image, file: bytes) -> tuple[Image.Image, Doubt | None]:
    """`image` is what Pillow read from `file`. Its own conversion would clip at 255."""
    tags = getattr(image, "tag_v2", {})
    if not image.mode.startswith(("I", "F")):
        # Of 16-bit pictures with several channels, Pillow keeps the upper byte.
        deep = file[24] == 16 if image.format == "PNG" else _first(tags, BITSPERSAMPLE) == 16
        dark = deep and 0 < np.max(image.convert("RGB").getextrema()) < 255 * _DARK
        return image, Doubt.DARK if dark else None

    pixels = np.asarray(image)
    bits = 32 if image.mode == "F" else _first(tags, BITSPERSAMPLE) or 16
    signed = _first(tags, SAMPLEFORMAT) == _SIGNED
    if image.mode == "I" and not signed:
        pixels = pixels.view(np.uint32)  # Pillow has no such mode.
    finite = np.isfinite(pixels)
    peak = float(pixels.max(initial=0, where=finite))
    fullest = 2 ** (bits - signed) - 1
    white = _png_white(file, pixels) if image.format == "PNG" else _tiff_white(tags, peak)
    doubt = None
    if white is None and bits == 32:
        usual = _USUAL_WHITES if image.mode == "F" else _USUAL_WHITES[1:]
        white = next((level for level in usual if peak <= level * _OVERSHOOT), fullest)
        doubt = None if image.mode == "F" and peak <= 1 else Doubt.GUESSED
    elif 0 < peak < (white or fullest) * _DARK:
        doubt = Doubt.DARK
    if pixels.min() < 0 or not finite.all():
        doubt = Doubt.NEGATIVE

    grey = np.nan_to_num(pixels.astype(np.float32), copy=False, posinf=0)
    grey *= 255 / (white or fullest)
    grey = np.rint(grey.clip(0, 255, out=grey), out=grey).astype(np.uint8)
    if _first(tags, PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[pixels == image.info["transparency"]] = 255
    return Image.fromarray(grey), doubt


def _tiff_white(tags: Any, peak: float) -> int | None:
    """Some programs note the picture's own brightest pixel in these tags, so only a bit depth counts."""
    for tag in (_S_MAX_SAMPLE_VALUE, _MAX_SAMPLE_VALUE):
        value = _first(tags, tag)
        if value in (2**bits - 1 for bits in range(8, 33)) and peak <= value:
            return int(value)
    return None


def _png_white(file: bytes, pixels: NDArray[Any]) -> int | None:
    """PNG has samples scaled up to 16 bits whatever sBIT says, but some cameras store them as they are.

    A sample that was scaled up, and is still that small, has at most 1 in the bits that were added.
    """
    chunk = re.search(rb"\0\0\0\x01sBIT([\x08-\x0f])", file[: file.find(b"IDAT")])
    if not chunk:
        return None
    white = (1 << chunk[1][0]) - 1
    unscaled = pixels.max() <= white and (pixels % (2**16 // (white + 1)) > 1).any()
    return white if unscaled else None


def _first(tags: Any, tag: int) -> Any:
    value = tags.get(tag)
    return value[0] if isinstance(value, tuple) else value
