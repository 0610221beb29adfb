"""The one way from image bytes to pixels, for a build's data and for a server's requests alike."""

import io
from contextlib import suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.pixel_depth import Doubt, to_eight_bits

MAX_PIXELS = 80_000_000

# Pillow knows many more, and some of them (EPS) start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def decode_image(data: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, and white where it is transparent."""
    return decode_with_doubt(data, max_pixels)[0]


def decode_with_doubt(data: bytes, max_pixels: int = MAX_PIXELS) -> tuple[Image.Image, Doubt | None]:
    """The same picture, and why its brightness may be wrong."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        image.load()
        # Damaged EXIF fails in many ways, and viewers show such a photo all the same.
        with suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        picture, doubt = to_eight_bits(image, data)
        return _rgb(picture), doubt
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
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
