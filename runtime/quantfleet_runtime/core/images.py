"""The one way from image bytes to pixels, for a build's data and for a server's requests alike."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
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
_SCAN_OF_THREE = b"\xff\xda\x00\x0c\x03"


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
    if (animation := _animation(data)) and min(animation[0]):
        (width, height), each, tile = *animation, 0
    else:
        with _opened(data, MAX_PIXELS) as image:
            (width, height), each = image.size, _bytes_per_pixel(image, data)
            tags = getattr(image, "tag_v2", {})
            tile = int(tags.get(TILEWIDTH, 0)) * int(tags.get(TILELENGTH, 0)) * _DECODER_BYTES["TIFF"]
    strips = 16 * min(width * height, max(_STRIP_PIXELS, width))
    return (width, height), int(width * height * each) + tile + strips + _ROW_BYTES * (width + height)


def _bytes_per_pixel(image: Image.Image, data: bytes) -> float:
    own = 1 if image.mode in ("1", "L", "P") else 4
    converted = _DEEP_BYTES if image.mode.startswith(("I", "F")) else 4
    if not isinstance(image, JpegImageFile):
        return own + converted + _DECODER_BYTES[image.format or ""]
    with suppress(Exception):  # Damaged EXIF.
        if image.mode == "RGB" and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            converted = 0
    # Opening stops after the first scan's header. Unless that scan is the whole picture, all coefficients
    # are in memory until it is decoded.
    end = image.fp.tell() if image.fp else 0
    in_one_scan = not image.info.get("progressive") and data[end - 14 : end - 9] == _SCAN_OF_THREE
    sampling = [across * down for _, across, down, _ in image.layer]
    coefficients = 0 if in_one_scan and len(sampling) == 3 else 2 * sum(sampling) / max(1, *sampling)
    return own + max(converted, coefficients)


def _animation(data: bytes) -> tuple[tuple[int, int], float] | None:
    """The size and the bytes for each pixel, where Pillow may fill a frame as soon as it opens the file."""
    with suppress(IndexError, struct.error):  # Pillow says what is wrong.
        if data.startswith(b"\x89PNG") and b"acTL" in data[: max(0, data.find(b"IDAT"))]:
            return struct.unpack_from(">II", data, 16), 4 + 8 + (_DEEP_BYTES if data[24] == 16 else 4)
        if data.startswith(b"GIF8"):
            screen_width, screen_height, flags = struct.unpack_from("<HHB", data, 6)
            at = 13 + (6 << (flags & 7) if flags & 0x80 else 0)
            while data[at] != ord(","):  # Up to the first frame, which may be larger than the screen.
                if data[at] == ord("!"):
                    at += 2
                    while data[at]:
                        at += data[at] + 1
                at += 1
            left, top, width, height = struct.unpack_from("<HHHH", data, at + 1)
            return (max(screen_width, left + width), max(screen_height, top + height)), 1 + 1 + 4
    return None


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
