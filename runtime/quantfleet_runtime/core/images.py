"""The one way from image bytes to pixels, for a build's data and for a server's requests alike."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.pixel_depth import Doubt, to_eight_bits

MAX_PIXELS = 80_000_000

# Pillow knows many more, and some of them (EPS) start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_DECODER_BYTES = {"PNG": 0, "GIF": 1, "BMP": 2, "PPM": 8, "TIFF": 8, "WEBP": 16, "AVIF": 28}
"""For each pixel, the most that a decoder keeps beside the picture."""
_DEEP_BYTES = 18
"""For each pixel of more than 8 bits, on its way to 8."""
_ROW_BYTES = 32
"""Pillow points to each row of each copy, and decoders buffer a row or two."""
_STRIP_PIXELS = 1 << 18


def decode_image(data: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, and white where it is transparent."""
    return decode_with_doubt(data, max_pixels)[0]


def decode_with_doubt(data: bytes, max_pixels: int = MAX_PIXELS) -> tuple[Image.Image, Doubt | None]:
    """The same picture, and why its brightness may be wrong."""
    with _opened(data, max_pixels) as image:
        image.load()
        # Damaged EXIF fails in many ways, and viewers show such a photo all the same.
        with suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        picture, doubt = to_eight_bits(image, data)
        return _rgb(picture), doubt


def measure_image(data: bytes) -> tuple[tuple[int, int], int]:
    """From its header alone: its size before it is turned upright, and the most bytes that decoding takes."""
    with _opened(data, MAX_PIXELS) as image:
        pixels = image.width * image.height
        own = 1 if image.mode in ("1", "L", "P") else 4
        converted = _DEEP_BYTES if image.mode.startswith(("I", "F")) else 4
        if sampling := [across * down for _, across, down, _ in getattr(image, "layer", ())]:
            # A JPEG of several scans has all its coefficients in memory, but only until it is decoded.
            beside = max(converted, 2 * sum(sampling) / max(*sampling, 1))
        else:
            beside = converted + _DECODER_BYTES[image.format or ""]
        tags = getattr(image, "tag_v2", {})
        tile = int(tags.get(TILEWIDTH, 0)) * int(tags.get(TILELENGTH, 0)) * _DECODER_BYTES["TIFF"]
        strips = 16 * min(pixels, max(_STRIP_PIXELS, image.width))
        return image.size, int(pixels * (own + beside)) + tile + strips + _ROW_BYTES * sum(image.size)


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        raise Failure(
            Cause.LIMIT_EXCEEDED, f"the image has more than {max_pixels:,} pixels; scale it down"
        ) from None
    except UnidentifiedImageError:
        raise Failure(
            Cause.INVALID_DATA, f"not an image in a supported format ({', '.join(_FORMATS)})"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, RuntimeError) as error:
        raise Failure(Cause.INVALID_DATA, f"the image is damaged ({error})") from None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        return _on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_white(image: Image.Image) -> Image.Image:
    """In strips, because each step makes a copy."""
    flat = Image.new("RGB", image.size)
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip)
        flat.paste(strip.convert("RGB"), (0, top))
    return flat
