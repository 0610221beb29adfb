"""A picture into the tensor that a model takes, as transformers and timm would make it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from quantfleet_runtime.tasks.settings import ImageSettings

_LONGEST_RESIZE = 8
"""In crops. Resizing the whole of a picture a pixel high would take gigabytes."""
_WEIGHT_BYTES = 48
_TENSOR_BYTES = 32
GROUND = 114
"""The grey that YOLO models are trained to see around a picture."""

Size = tuple[int, int]
"""Width and height."""


@dataclass(frozen=True)
class Frame:
    """Where a model's input lies on the resized picture. It may reach beyond it."""

    resized: Size
    corner: tuple[int, int]
    size: Size

    def shares(self, corners: NDArray[Any]) -> NDArray[Any]:
        """From boxes in the input's pixels to shares of the picture."""
        found: NDArray[Any] = (corners + np.array(self.corner * 2)) / (self.resized * 2)
        return found


def frame_of(picture: Size, settings: ImageSettings) -> Frame:
    size, edge = (settings.width, settings.height), settings.resize
    if settings.letterbox:
        scale = min(size[0] / picture[0], size[1] / picture[1])
        width, height = (max(1, round(side * scale)) for side in picture)
        return Frame((width, height), (-((size[0] - width) // 2), -((size[1] - height) // 2)), size)
    if not isinstance(edge, int):
        height, width = edge
    elif settings.longest_edge:
        width, height = size = _scaled_within(picture, edge, settings.longest_edge)
    else:
        longer = int(edge * max(picture) / min(picture))
        width, height = (edge, longer) if picture[0] <= picture[1] else (longer, edge)
    left, top = (
        round(spare / 2) if settings.crop_rounding == "Nearest" else spare // 2
        for spare in (width - size[0], height - size[1])
    )
    return Frame((width, height), (left, top), size)


def to_tensor(image: Image.Image, settings: ImageSettings) -> NDArray[Any]:
    """With a batch axis of one."""
    if settings.colors == "Greyscale":
        image = image.convert("L")
    return as_input(np.asarray(_fit(image, settings)), settings)


def as_input(pixels: NDArray[np.uint8], settings: ImageSettings) -> NDArray[Any]:
    """From RGB or grey pixels of the input's size."""
    pixels = np.atleast_3d(pixels)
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
    elif settings.longest_edge:
        edge, crop = settings.longest_edge, settings.resize * settings.longest_edge
        resized = crop
    else:
        edge, resized = settings.resize, settings.resize**2 * longer // shorter
        if edge >= max(settings.width, settings.height):
            resized = min(resized, _LONGEST_RESIZE * crop)
    grey = shorter * longer if settings.colors == "Greyscale" else 0
    # Pillow resizes one axis at a time, with a table of weights for each.
    return grey + 4 * (edge * longer + resized) + _WEIGHT_BYTES * (shorter + longer) + _TENSOR_BYTES * crop


def _fit(image: Image.Image, settings: ImageSettings) -> Image.Image:
    frame = frame_of(image.size, settings)
    (width, height), (left, top) = frame.resized, frame.corner
    right, bottom = left + frame.size[0], top + frame.size[1]
    if settings.letterbox:
        ground = Image.new(image.mode, frame.size, (GROUND,) * len(image.mode))
        ground.paste(image.resize(frame.resized, settings.resample), (-left, -top))
        return ground
    if min(left, top) >= 0 and width * height > _LONGEST_RESIZE * math.prod(frame.size):
        across, down = image.width / width, image.height / height
        box = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
        return image.resize(frame.size, settings.resample, box)
    return image.resize(frame.resized, settings.resample).crop((left, top, right, bottom))


def _scaled_within(size: Size, shorter: int, longest: int) -> Size:
    """Rounded as DETR's processor does."""
    edge = min(shorter, longest * min(size) / max(size))
    if round(edge) == min(size):
        return size
    short, long = max(1, round(edge)), int(edge * max(size) / min(size))
    return (short, long) if size[0] < size[1] else (long, short)
