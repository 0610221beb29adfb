"""A picture into the tensor that a model takes, as transformers and timm would make it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from quantfleet_runtime.tasks.settings import ImageSettings

_LONGEST_RESIZE = 8
"""In crops. Resizing the whole of a picture a pixel high would take gigabytes."""
_WEIGHT_BYTES = 48
_TENSOR_BYTES = 32


def to_tensor(image: Image.Image, settings: ImageSettings) -> NDArray[Any]:
    """With a batch axis of one."""
    if settings.colors == "Greyscale":
        image = image.convert("L")
    pixels = np.asarray(_fit(image, settings)).reshape(settings.height, settings.width, -1)
    if settings.colors == "BGR":
        pixels = pixels[..., ::-1]
    scale, offset = np.array(settings.scale, np.float32), np.array(settings.offset, np.float32)
    if settings.layout == "NCHW":
        pixels, scale, offset = pixels.transpose(2, 0, 1), scale[:, None, None], offset[:, None, None]
    if np.dtype(settings.dtype).kind != "f":
        return np.ascontiguousarray(pixels[None], settings.dtype)
    values = np.ascontiguousarray(pixels, np.float32)
    values *= scale
    values += offset
    return values[None].astype(settings.dtype, copy=False)


def fitting_bytes(size: tuple[int, int], settings: ImageSettings) -> int:
    """The most that `to_tensor` takes beside a picture of this size, either way up."""
    shorter, longer = sorted(size)
    crop = settings.width * settings.height
    if not isinstance(settings.resize, int):
        edge, resized = max(settings.resize), math.prod(settings.resize)
    else:
        edge, resized = settings.resize, settings.resize**2 * longer // shorter
        if edge >= max(settings.width, settings.height):
            resized = min(resized, _LONGEST_RESIZE * crop)
    grey = shorter * longer if settings.colors == "Greyscale" else 0
    # Pillow resizes one axis at a time, with a table of weights for each.
    return grey + 4 * (edge * longer + resized) + _WEIGHT_BYTES * (shorter + longer) + _TENSOR_BYTES * crop


def _fit(image: Image.Image, settings: ImageSettings) -> Image.Image:
    if isinstance(settings.resize, int):
        edge = settings.resize
        longer = int(edge * max(image.size) / min(image.size))
        width, height = (edge, longer) if image.width <= image.height else (longer, edge)
    else:
        height, width = settings.resize
    left, top = (
        round(spare / 2) if settings.crop_rounding == "Nearest" else spare // 2
        for spare in (width - settings.width, height - settings.height)
    )
    right, bottom = left + settings.width, top + settings.height
    if min(left, top) >= 0 and width * height > _LONGEST_RESIZE * settings.width * settings.height:
        across, down = image.width / width, image.height / height
        box = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
        return image.resize((settings.width, settings.height), settings.resample, box)
    return image.resize((width, height), settings.resample).crop((left, top, right, bottom))
