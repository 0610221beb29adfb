"""A JPEG into a model's input in about half the time: nearly the pixels of `pixels.py`, but not quite.

The decoder scales the picture down as far as leaves the resize nothing to enlarge, and only what the crop
keeps is resized. The filter and its place on the picture are the model's own: a cheaper filter, or a crop
rounded to whole pixels, changes several times as many answers.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from quantfleet_runtime.core.jpeg import Jpeg, read_jpeg
from quantfleet_runtime.tasks.pixels import GROUND, Size, frame_of
from quantfleet_runtime.tasks.settings import ImageSettings

try:
    import cykooz_resizer as simd
except ImportError:  # It has no wheel for Linux on ARM. Pillow gives the same pixels but for rounding.
    simd = None

_FILTERS: dict[int, tuple[str, int]] = {
    Image.Resampling.BILINEAR: ("bilinear", 1),
    Image.Resampling.BICUBIC: ("catmull_rom", 2),
    Image.Resampling.LANCZOS: ("lanczos3", 3),
}
"""The resizer's name for each, and how many pixels it reaches to either side."""


def suited_jpeg(data: bytes, settings: ImageSettings) -> Jpeg | None:
    return read_jpeg(data) if settings.resample in _FILTERS else None


def fast_pixels(data: bytes, settings: ImageSettings) -> tuple[NDArray[np.uint8], Size] | None:
    """The input's pixels, and the size of the upright picture. None for a file that must go the exact way."""
    if (jpeg := suited_jpeg(data, settings)) is None:
        return None
    frame = frame_of(jpeg.size, settings)
    if (decoded := jpeg.decode(at_least=frame.resized)) is None:
        return None
    picture, origin, extent = decoded
    kept, read, box, padding = [], [], [], []
    for axis in (0, 1):
        start, stop = frame.corner[axis], frame.corner[axis] + frame.size[axis]
        first, last = max(start, 0), min(stop, frame.resized[axis])
        step = extent[axis] / frame.resized[axis]
        low, high = origin[axis] + first * step, origin[axis] + last * step
        reach = _FILTERS[settings.resample][1] * max(step, 1)
        span = slice(max(0, math.floor(low - reach)), min(math.ceil(high + reach), picture.shape[1 - axis]))
        kept.append(last - first)
        read.append(span)
        box.append((low - span.start, min(high, span.stop) - span.start))
        padding.append((first - start, stop - last))
    part = picture[read[1], read[0]]
    source, size = part.tobytes(), (part.shape[1], part.shape[0])
    del decoded, picture, part  # The resizer makes a copy, and the server's budget allows for two.
    pixels = _resized(source, size, box, (kept[0], kept[1]), settings.resample)
    if tuple(kept) != frame.size:
        ground = GROUND if settings.letterbox else 0
        pixels = np.pad(pixels, [padding[1], padding[0], (0, 0)], constant_values=ground)
    if settings.colors == "Greyscale":
        pixels = np.asarray(Image.fromarray(pixels).convert("L"))
    return pixels, jpeg.size


def _resized(rgb: bytes, size: Size, box: list[tuple[float, float]], to: Size, resample: int) -> NDArray[Any]:
    (left, right), (top, bottom) = box
    if simd is None:
        return np.asarray(Image.frombytes("RGB", size, rgb).resize(to, resample, (left, top, right, bottom)))
    method = simd.ResizeAlg.convolution(simd.FilterType[_FILTERS[resample][0]])
    image = simd.ImageData(*size, simd.PixelType.U8x3, rgb)
    # One axis a call. Given both, it takes the first and last columns' taps for the outermost, and reads
    # out of bounds where theirs happen to be zero.
    for result, crop in (
        ((size[0], to[1]), simd.CropBox(0, top, size[0], bottom - top)),
        (to, simd.CropBox(left, 0, right - left, to[1])),
    ):
        source, image = image, simd.ImageData(*result, simd.PixelType.U8x3)
        simd.Resizer().resize(source, image, simd.ResizeOptions(method, crop_box=crop))
    return np.frombuffer(image.get_buffer(), np.uint8).reshape(to[1], to[0], 3)
