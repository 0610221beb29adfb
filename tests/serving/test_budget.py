"""The budget and what it is told, without a server."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from quantfleet_runtime.core.images import decode_image
from quantfleet_runtime.core.memory import memory_limit
from quantfleet_runtime.serving.budget import Budget, Holding
from quantfleet_runtime.serving.errors import RequestError, Status
from quantfleet_runtime.serving.grpc.messages import MESSAGES
from quantfleet_runtime.serving.grpc.wire import parsed_bytes, split_raw
from tests.serving.running import environment

MIB = 1 << 20


@pytest.mark.parametrize(
    ("file", "text", "limit"),
    [
        ("memory.max", "536870912\n", 512 * MIB),
        ("memory.max", "max\n", None),
        ("memory/memory.limit_in_bytes", "536870912\n", 512 * MIB),
        ("memory/memory.limit_in_bytes", "9223372036854771712\n", None),
        ("cpu.max", "max 100000\n", None),
    ],
)
def test_the_limit_is_read_from_either_version_of_cgroups(tmp_path, file, text, limit):
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text(text)
    assert memory_limit(tmp_path) == limit


def held(budget, size):
    holding = Holding(budget)
    holding.take(size)
    return holding


def refusal(action, *arguments):
    with pytest.raises(RequestError) as refused:
        action(*arguments)
    return refused.value.status


def fill(budget, size):
    with pytest.raises(RequestError, match="memory is taken"):
        [held(budget, size) for _ in range(10_000)]


def test_larger_requests_leave_room_for_smaller_ones_and_none_passes_the_budget():
    budget = Budget(20, 512 * MIB, lambda: 100 * MIB)
    for size in (30 * MIB, MIB, 1 << 16):
        before = budget.held
        fill(budget, size)
        assert before < budget.held <= budget.total < 412 * MIB
    assert refusal(held, budget, 400 * MIB) is Status.TOO_LARGE, "no retry would help"


@pytest.mark.parametrize(("used", "others"), [(420, 30), (490, 0)])
def test_memory_that_the_budget_does_not_see_keeps_out_large_requests_alone(used, others):
    resident = [100 * MIB]
    budget = Budget(20, 512 * MIB, lambda: resident[0])
    held(budget, others * MIB)
    resident[0] = used * MIB
    assert refusal(held, budget, 30 * MIB) is Status.OVERLOADED
    assert refusal(budget.work(30 * MIB, 0, "it", "send less").__enter__) is Status.OVERLOADED
    assert held(budget, MIB).size == budget.held - others * MIB == MIB


def test_an_engine_that_kept_the_memory_of_a_large_batch_does_not_keep_out_a_photo_that_fits():
    resident = [160 * MIB]
    budget = Budget(20, 1024 * MIB, lambda: resident[0])
    resident[0] = 880 * MIB
    with budget.work(60 * MIB, held(budget, 4 * MIB).size, "it", "scale it down"):
        assert (budget.held, budget.working) == (4 * MIB, 60 * MIB)


def test_only_a_caller_that_falls_behind_loses_its_room_and_only_when_it_is_needed():
    budget, evicted = Budget(20, 512 * MIB, lambda: 100 * MIB), []
    stalled, trickling, steady = holdings = [held(budget, size * MIB) for size in (42, 41, 43)]
    for holding in holdings:
        holding.wait_for_caller(lambda holding=holding: evicted.append(holding))
    assert refusal(held, budget, 40 * MIB) is Status.OVERLOADED
    for _ in range(30):
        budget.tick(0.1)
        trickling.moved(10)
        steady.moved(MIB)
    assert evicted == []
    for gone in ([stalled], [stalled, trickling]):
        held(budget, 40 * MIB)
        assert evicted == gone
    assert refusal(held, budget, 40 * MIB) is Status.OVERLOADED


def test_work_waits_for_other_work_and_never_for_a_caller():
    budget = Budget(20, 512 * MIB, lambda: 100 * MIB)

    def work(size):
        with budget.work(size, 0, "it", "send less"):
            return budget.working

    with ThreadPoolExecutor(1) as thread:
        with budget.work(200 * MIB, 0, "it", "send less"):
            second = thread.submit(work, 150 * MIB)
            assert work(MIB) == 201 * MIB
        assert second.result() == 150 * MIB
    held(budget, 100 * MIB).wait_for_caller(lambda: None)
    assert refusal(work, 200 * MIB) is Status.OVERLOADED
    budget.tick(2)
    assert work(200 * MIB) == 200 * MIB, "the slow caller made way for the retry"


def test_a_grpc_message_is_charged_for_what_parsing_makes_of_it():
    def charge(raw=(), **contents):
        message = MESSAGES["ModelInferRequest"](model_name="model", raw_input_contents=raw)
        message.inputs.add(name="x", datatype="FP32", shape=[1, 2], contents=contents)
        return parsed_bytes(message.SerializeToString()) // MIB

    assert charge([bytes(MIB)]) == charge(bytes_contents=[bytes(MIB)]) == 2
    assert charge(bytes_contents=[bytes(MIB // 256)] * 256) == 2, "a batch of pictures"
    assert charge(fp32_contents=[0] * (MIB // 4)) == 2
    assert charge(int64_contents=[0] * MIB) >= 16
    assert charge(bytes_contents=[b""] * MIB) >= 32
    assert parsed_bytes(b"\x3a" + b"\xff" * 99) > 0, "damage is the parser's to report"


@pytest.mark.parametrize("count", [0, 2, 100])
def test_splitting_off_raw_contents_loses_nothing(count):
    kind = MESSAGES["ModelInferRequest"]
    whole = kind(model_name="model", raw_input_contents=[bytes([n]) * 200 * n for n in range(count)])
    data = whole.SerializeToString() + kind(id="last").SerializeToString()
    rest, raw = split_raw(data)
    parsed = kind.FromString(rest)
    assert (raw is None, len(rest) < 20) == (count == 100, count != 100), "too many are left to the parser"
    if raw is not None:
        assert list(parsed.raw_input_contents) == [b""] * count
        parsed.raw_input_contents[:] = map(bytes, raw)
    assert parsed == kind.FromString(data)
    for damaged in (data[:-1], data[:-5], data + b"\x3a\x05ab"):
        assert split_raw(damaged) == (damaged, None)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "RGB"])
def test_flattening_in_strips_gives_the_pixels_of_the_whole(mode):
    noise = np.random.default_rng(0).integers(0, 256, (700, 801, 4), np.uint8)
    file = io.BytesIO()
    transparency = {"P": {"transparency": bytes(range(256))}, "L": {"transparency": 7}}
    transparency["RGB"] = {"transparency": tuple(noise[-1, -1, :3].tolist())}
    image = Image.fromarray(noise)
    image = image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)
    image.save(file, "PNG", compress_level=0, **transparency.get(mode, {}))
    whole = Image.alpha_composite(Image.new("RGBA", image.size, "white"), Image.open(file).convert("RGBA"))
    assert decode_image(file.getvalue()).tobytes() == whole.convert("RGB").tobytes()


_MEASURE = """
import sys
from pathlib import Path
from quantfleet_runtime.core import images, memory
from quantfleet_runtime.tasks import fast_pixels, pixels, settings

def peak(function):
    Path("/proc/self/clear_refs").write_text("5")
    before, result = memory.resident_bytes(), function()
    most = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    return result, most - before

images.Image.init()
memory.ctypes.CDLL(None).mallopt(-3, 1 << 16)  # Or one picture would reuse what the last has freed.
model = settings.ImageSettings(input="x", height=224, width=224, resize=256, scale=[1] * 3, offset=[0] * 3)
for file in sorted(Path(sys.argv[1]).iterdir()):
    data = file.read_bytes()
    (size, needs), header = peak(lambda: images.measure_image(data))
    _, taken = peak(lambda: pixels.to_tensor(images.decode_image(data), model))
    for way in ({}, {"letterbox": True, "height": 1100, "width": 1100, "resize": (1100, 1100)}):
        fast = model.model_copy(update=way)
        _, quick = peak(lambda: fast_pixels.fast_pixels(data, fast))
        assert quick <= needs + pixels.fitting_bytes(size, fast), file.name
    print(file.name, header, taken, needs + pixels.fitting_bytes(size, model) + 2 * len(data))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_picture_takes_more_memory_than_its_header_was_charged_for(tmp_path):
    second, turned = Image.new("RGBA", (2000, 1500), "red"), Image.Exif()
    turned[274] = 6
    pictures = {
        "alpha.png": ("RGBA", {}),
        "deep.png": ("I;16", {"transparency": 0}),
        "turned.jpg": ("RGB", {"exif": turned}),
        "plain.jpg": ("RGB", {}),
        "colour.jpg": ("RGB", {"progressive": True, "subsampling": 0}),
        "progressive.jpg": ("CMYK", {"progressive": True}),
        "palette.gif": ("P", {"transparency": 0, "disposal": 2, "comment": "a, b" * 99}),
        "animated.png": ("RGBA", {"save_all": True, "append_images": [second], "disposal": 1}),
        "float.tiff": ("F", {"compression": "tiff_lzw", "strip_size": 1 << 30}),
        "lossless.webp": ("RGBA", {"lossless": True, "method": 0}),
        "alpha.avif": ("RGBA", {"speed": 10, "subsampling": "4:4:4"}),
    }
    for name, (mode, options) in pictures.items():
        Image.new(mode, (2000, 1500)).save(tmp_path / name, **options)
    Image.new("LA", (1, 1 << 20)).save(tmp_path / "thin.png")
    command = [sys.executable, "-c", _MEASURE, tmp_path]
    lines = subprocess.check_output(command, env=environment(), text=True).splitlines()
    assert len(lines) == len(pictures) + 1
    for name, header, taken, charged in map(str.split, lines):
        assert int(header) < 2_500_000, name
        assert 3_000_000 < int(taken) <= int(charged), name
