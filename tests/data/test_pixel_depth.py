import io
import struct

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from quantfleet_runtime.core.images import decode_image, decode_with_doubt
from quantfleet_runtime.core.pixel_depth import Doubt

RAMP = np.arange(256).reshape(16, 16)
MAX_SAMPLE_VALUE, PHOTOMETRIC = 281, 262


def ramp(white, dtype):
    values = RAMP / 255 * white
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def png(pixels, significant_bits=None, **options):
    file, chunks = io.BytesIO(), PngImagePlugin.PngInfo()
    if significant_bits:
        chunks.add(b"sBIT", bytes([significant_bits]))
    Image.fromarray(pixels).save(file, "PNG", pnginfo=chunks, **options)
    return file.getvalue()


def pgm(pixels, white):
    return b"P5 16 16 %d\n" % white + pixels.astype(">u2").tobytes()


def tiff(pixels, bits=None, tags=()):
    """By hand, because Pillow writes neither packed nor unsigned 32-bit samples."""
    body = pixels.tobytes()
    if bits:
        body = int("".join(f"{value:0{bits}b}" for value in pixels.flat), 2).to_bytes(pixels.size * bits // 8)
    fields = {
        256: 16,
        257: 16,
        258: bits or pixels.itemsize * 8,
        PHOTOMETRIC: 1,
        273: 8,
        277: pixels.size // 256,
        279: len(body),
        339: {"u": 1, "i": 2, "f": 3}[pixels.dtype.kind],
    } | dict(tags)
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in sorted(fields.items()))
    return (
        b"II*\0"
        + struct.pack("<I", 8 + len(body))
        + body
        + struct.pack("<H", len(fields))
        + entries
        + bytes(4)
    )


RAMPS = {
    "16-bit PNG": (png(ramp(65535, "u2")), None),
    "12-bit PNG, scaled up as the standard says": (png(ramp(4095, "u2") << 4, 12), None),
    "12-bit PNG, not scaled up": (png(ramp(4095, "u2"), 12), None),
    "10-bit PNG, not scaled up": (png(ramp(1023, "u2"), 10), None),
    "12-bit PGM": (pgm(ramp(4095, "u2"), 4095), None),
    "16-bit PGM": (pgm(ramp(65535, "u2"), 65535), None),
    "packed 12-bit TIFF": (tiff(ramp(4095, "u2"), bits=12), None),
    "12 bits in a 16-bit TIFF": (tiff(ramp(4095, "u2"), tags={MAX_SAMPLE_VALUE: 4095}), None),
    "12 bits in a 32-bit TIFF": (tiff(ramp(4095, "i4"), tags={MAX_SAMPLE_VALUE: 4095}), None),
    "a tag that the pixels exceed": (tiff(ramp(65535, "u2"), tags={MAX_SAMPLE_VALUE: 255}), None),
    "signed 16-bit TIFF": (tiff(ramp(32767, "i2")), None),
    "white is zero": (tiff(65535 - ramp(65535, "u2"), tags={PHOTOMETRIC: 0}), None),
    "floats to 1": (tiff(ramp(1, "f4")), None),
    "floats to 255": (tiff(ramp(255, "f4")), Doubt.GUESSED),
    "floats to 65535": (tiff(ramp(65535, "f4")), Doubt.GUESSED),
    "8 bits in 32": (tiff(ramp(255, "i4")), Doubt.GUESSED),
    "16 bits in 32": (tiff(ramp(65535, "i4")), Doubt.GUESSED),
    "signed 32 bits": (tiff(ramp(2**31 - 1, "i4")), Doubt.GUESSED),
    "unsigned 32 bits": (tiff(ramp(2**32 - 1, "u4")), Doubt.GUESSED),
}


def grey(data):
    return np.asarray(decode_image(data))[..., 0].astype(int)


@pytest.mark.parametrize(("data", "doubt"), RAMPS.values(), ids=RAMPS)
def test_black_to_white_stays_black_to_white(data, doubt):
    assert np.abs(grey(data) - RAMP).max() <= 1
    assert decode_with_doubt(data)[1] is doubt


@pytest.mark.parametrize(
    "data",
    [
        png(ramp(4095, "u2")),
        png(ramp(255, "u2") << 4, 12),
        tiff(ramp(4095, "u2")),
        tiff(ramp(4080, "u2"), tags={MAX_SAMPLE_VALUE: 4080}),
        tiff(np.dstack([ramp(4095, "u2")] * 3), tags={PHOTOMETRIC: 2}),
        tiff(ramp(255, "u2"), bits=12),
    ],
    ids=["PNG", "12-bit PNG", "TIFF", "a tag with its own brightest pixel", "colour", "12-bit TIFF"],
)
def test_a_dark_picture_stays_dark_and_is_doubted(data):
    assert np.abs(grey(data) - RAMP / 16).max() <= 1
    assert decode_with_doubt(data)[1] is Doubt.DARK


def test_a_dark_picture_of_eight_bits_is_not_doubted():
    assert decode_with_doubt(png(ramp(15, "u1")))[1] is None


@pytest.mark.parametrize(
    ("odd", "shown", "doubt"),
    [
        (1.1, 255, Doubt.GUESSED),
        (-0.5, 0, Doubt.NEGATIVE),
        (np.nan, 0, Doubt.NEGATIVE),
        (np.inf, 0, Doubt.NEGATIVE),
    ],
)
def test_one_odd_float_leaves_the_others_alone(odd, shown, doubt):
    pixels = ramp(1, "f4")
    pixels[0, 0] = odd
    assert grey(tiff(pixels)).ravel().tolist() == [shown, *range(1, 256)]
    assert decode_with_doubt(tiff(pixels))[1] is doubt


def test_a_transparent_level_is_white():
    assert grey(png(ramp(65535, "u2"), transparency=257))[0, :3].tolist() == [0, 255, 2]


def test_a_build_warns_once_of_each_doubt(read):
    files = {
        "cat/dim.png": png(ramp(4095, "u2")),
        "cat/dimmer.png": png(ramp(1023, "u2")),
        "dog/wide.tiff": tiff(ramp(255, "i4")),
        "dog/sound.png": png(ramp(65535, "u2")),
    }
    data = read.dataset(files, task="images")
    dark, guessed = sorted((w for w in data.warnings if "sampled pictures" in w), reverse=True)
    assert len(data.samples) == 4
    assert dark.startswith("gate.data: 2 of the sampled pictures use under a quarter")
    assert "white was guessed" in guessed
    assert "dog/wide.tiff" in guessed


@pytest.mark.parametrize("advised", [ramp(255, "u1"), ramp(65535, "u2")], ids=["8 bits", "the whole of 16"])
def test_the_advice_ends_the_warning(read, advised):
    warnings = read.dataset({"cat/a.png": png(advised), "dog/b.tiff": tiff(advised)}, task="images").warnings
    assert not [warning for warning in warnings if "sampled pictures" in warning]
