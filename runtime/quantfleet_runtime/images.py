"""The one way from image bytes to pixels, for a build's data and for a server's requests alike."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from quantfleet_api.failures import Cause, Failure

MAX_PIXELS = 80_000_000

# Pillow knows many more, and some of them (EPS) start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def decode_image(data: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, and white where it is transparent."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        image.load()
        return _rgb(_upright(image))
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


def _upright(image: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Damaged EXIF fails in many ways, and viewers show such a photo all the same.
        return image
    return image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bit(image)
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    if image.mode == "F":
        scale = 255.0 if image.getextrema()[1] <= 1 else 1.0  # type: ignore[operator]
    else:
        image, scale = image.convert("I"), 1 / 257
    scaled = image.point(lambda value: value * scale + 0.5).convert("L")
    scaled.info.pop("transparency", None)
    return scaled
