"""A detector whose weights are written out, in each exporter's layout, and pictures that it is right on.

It boxes the red, the green and the blue pixels of a picture. As a real one does, it gives each box several
times, a little moved and less sure, so that suppression has work to do.
"""

import io

import numpy as np
import onnx
import yaml
from onnx import numpy_helper
from PIL import Image

NAMES = ["red", "green", "blue"]
HEIGHT, WIDTH = 64, 96
ULTRALYTICS = {"task": "detect", "names": str(dict(enumerate(NAMES))), "imgsz": str([HEIGHT, WIDTH])}
COPIES = 4

_BODY = """
    colours = Conv(images, tell, dark)
    mask = Clip(colours, zero, one)
    across = ReduceMax<axes=[2], keepdims=0>(mask)
    down = ReduceMax<axes=[3], keepdims=0>(mask)
    w = ReduceSum(across, last)
    h = ReduceSum(down, last)
    x_sum = MatMul(across, xs)
    y_sum = MatMul(down, ys)
    sums = Concat<axis=2>(x_sum, y_sum)
    size = Concat<axis=2>(w, h)
    some = Max(size, one)
    centre = Div(sums, some)
    box = Concat<axis=2>(centre, size)
    repeated = Tile(box, copies)
    boxes = Add(repeated, moves)
    peak = ReduceMax<axes=[2]>(across)
    peaks = Tile(peak, copies)
    sure = Mul(peaks, fading)
    by_class = Mul(sure, one_hot)
    corners = MatMul(boxes, to_corners)
"""
_SUPPRESSION = """
    scores_first = Transpose<perm=[0, 2, 1]>(by_class)
    kept = NonMaxSuppression(corners, scores_first, most, half, tenth)
    which = Gather<axis=1>(kept, two)
    table = Concat<axis=2>(corners, sure, index)
"""
_ENDINGS = {
    "YOLOv8": ("float[N, 7, 12] out", "t = Concat<axis=2>(boxes, by_class) out = Transpose<perm=[0,2,1]>(t)"),
    "YOLOv8, transposed": ("float[N, 12, 7] out", "out = Concat<axis=2>(boxes, by_class)"),
    "YOLOv8, in shares": ("float[N, 12, 7] out", "s = Div(boxes, sides) out = Concat<axis=2>(s, by_class)"),
    "YOLOv5": (
        "float[N, 12, 8] out",
        "all = Mul(peaks, one_hot) out = Concat<axis=2>(boxes, sure, all)",
    ),
    "EndToEnd": ("float[1, K, 6] out", _SUPPRESSION + "out = Gather<axis=1>(table, which)"),
    "YOLOv7": (
        "float[K, 7] out",
        _SUPPRESSION
        + "z = Mul(sure, zero) t = Concat<axis=2>(z, corners, index, sure) g = Gather<axis=1>(t, which) "
        "out = Squeeze(g, first)",
    ),
    "lists": (
        "float[K, 4] det_boxes, float[K] det_scores, int64[K] det_labels",
        _SUPPRESSION + "c = Squeeze(corners, first) det_boxes = Gather(c, which) s = Reshape(sure, flat) "
        "det_scores = Gather(s, which) det_labels = Gather<axis=1>(kept, second)",
    ),
}
LAYOUTS = list(_ENDINGS)


def write_detector(path, layout="YOLOv8", metadata=ULTRALYTICS, free_size=False):
    outputs, ending = _ENDINGS[layout]
    batch, size = 1 if "kept" in ending else "N", "H, W" if free_size else f"{HEIGHT}, {WIDTH}"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13]> detector (float[{batch}, 3, {size}] images) => ({outputs})'
        f"{{ {_BODY} {ending} }}"
    )
    steps = np.arange(COPIES).repeat(3)[:, None]
    floats = {
        "tell": (2.1 * np.eye(3) - 1.05)[..., None, None],
        "dark": np.full(3, -0.02),
        "xs": np.arange(WIDTH)[:, None] + 0.5,
        "ys": np.arange(HEIGHT)[:, None] + 0.5,
        "moves": steps * [0.2, 0, 0, 0],
        "fading": 0.9 - 0.15 * steps,
        "one_hot": np.tile(np.eye(3), (COPIES, 1)),
        "index": np.tile(np.arange(3), COPIES)[None, :, None],
        "to_corners": [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]],
        "sides": [WIDTH, HEIGHT] * 2,
    } | {"zero": 0, "one": 1, "half": [0.5], "tenth": [0.1]}
    wholes = {"last": [2], "first": [0], "flat": [-1], "copies": [1, COPIES, 1], "most": [9]}
    constants = {name: np.array(value, np.float32) for name, value in floats.items()}
    constants |= {name: np.array(value) for name, value in (wholes | {"second": 1, "two": 2}).items()}
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(constants[n], n) for n in constants if n in used)
    onnx.helper.set_model_props(model, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def picture(size, objects):
    """`objects` maps a name to its box in pixels."""
    image = Image.new("RGB", size)
    for name, box in objects.items():
        image.paste(tuple(255 * (name == other) for other in NAMES), tuple(box))
    return image


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def write_yolo_data(folder, rows=60, split="val"):
    """Pictures of many shapes, some of them empty. Each colour keeps to a third of the width."""
    random = np.random.default_rng(list(split.encode()))
    for part in ("images", "labels"):
        (folder / part / split).mkdir(parents=True)
    for row in range(rows):
        width, height = size = tuple(random.integers([120, 90], [240, 200]).tolist())
        objects, lines = {}, []
        for index in np.flatnonzero(random.random(3) < 0.6):
            x0, y0 = (index + random.uniform(0, 0.2)) / 3 * width, random.uniform(0, 0.4) * height
            box = x0, y0, x1, y1 = [int(n) for n in (x0, y0, x0 + 0.25 * width, y0 + 0.5 * height)]
            objects[NAMES[index]] = box
            shares = np.array([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]) / (size * 2)
            lines.append(" ".join(map(str, [index, *shares])))
        picture(size, objects).save(folder / f"images/{split}/{row}.png")
        if lines:
            (folder / f"labels/{split}/{row}.txt").write_text("\n".join(lines))
    splits = {path.name: f"images/{path.name}" for path in (folder / "images").iterdir()}
    (folder / "data.yaml").write_text(yaml.safe_dump(splits | {"names": NAMES}))
    return folder
