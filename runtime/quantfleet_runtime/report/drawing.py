"""Small pictures for the report. Encoded anew, so that no byte or metadata of a file reaches the page."""

import base64
import io
from collections.abc import Sequence

from PIL import Image, ImageDraw

from quantfleet_runtime.core.images import decode_image
from quantfleet_runtime.tasks.boxes import Boxes

_THUMBNAIL_PIXELS = 96
_DRAWING_PIXELS = 320
_GOLDEN_ANGLE = 137.5
"""Between the hues of one class and the next, so that few are alike."""


def thumbnail(picture: bytes) -> str:
    image = decode_image(picture)
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    return _as_base64(image)


def with_boxes(picture: bytes, boxes: Boxes, names: Sequence[str]) -> str:
    image = decode_image(picture)
    image.thumbnail((_DRAWING_PIXELS, _DRAWING_PIXELS))
    pen = ImageDraw.Draw(image)
    each = zip((boxes.corners * (image.size * 2)).tolist(), boxes.scores, boxes.classes, strict=True)
    for corners, score, index in reversed(list(each)):  # The best on top.
        colour, text = f"hsl({index * _GOLDEN_ANGLE % 360:.0f}, 90%, 60%)", f"{names[index]} {score:.2f}"
        pen.rectangle(corners, outline=colour, width=2)
        pen.rectangle(pen.textbbox(corners[:2], text), fill=colour)
        pen.text(corners[:2], text, fill="black")
    return _as_base64(image)


def _as_base64(image: Image.Image) -> str:
    file = io.BytesIO()
    image.info.clear()
    image.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
