"""A model's image preprocessing, put in the few steps that a server can do without transformers."""

from typing import Any

import numpy as np
from PIL import Image

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ImageInput, ModelSource
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.models.detector import is_from_ultralytics, yolo_preprocessing
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.loading import through_transformers
from quantfleet_runtime.models.timm_config import is_timm, timm_preprocessing
from quantfleet_runtime.tasks.pixels import to_tensor
from quantfleet_runtime.tasks.settings import DetectionSettings, ImageSettings

_FILTERS = {"Nearest": 0, "Lanczos": 1, "Bilinear": 2, "Bicubic": 3}
_WELL_KNOWN = ("ViTImageProcessor", "ConvNextImageProcessor")
"""Saved in full, these mean just what their fields say, and spare an ONNX build importing torch."""
_DESCRIBE_IT = "describe it in model.image (height, width, mean and std)"

Steps = dict[str, Any]
"""Fields of `ImageSettings`, with `mean` and `std` for pixels from 0 to 1 in place of scale and offset."""


def image_settings(
    files: ModelFiles, source: ModelSource, detection: DetectionSettings | None = None
) -> ImageSettings:
    wanted = source.image or ImageInput()
    config = files.read("config.json")
    if files.header:
        spec = files.header.inputs[0]
        if len(files.header.inputs) != 1 or len(spec.shape) != 4:
            found = ", ".join(f"{one.name} {one.shape}" for one in files.header.inputs)
            raise Failure(
                Cause.UNSUPPORTED_MODEL,
                "model: a model of pictures needs one input, [batch, channels, height, width] or channels "
                f"last, and this has {found}; export its image tower alone, or set model.task: Tensors",
            )
    else:
        channels = config.get("num_channels") or config.get("pretrained_cfg", {}).get("input_size", [3])[0]
        spec = TensorSpec(name="pixel_values", dtype="float32", shape=[-1, channels, -1, -1])
    # A full description stands alone, so it also serves where the model's own cannot be reproduced.
    own = None if all(wanted.has(field) for field in ("height", "mean", "std")) else _own_steps(files, source)
    is_yolo = detection is not None and detection.layout != "DETR"
    if own is None and is_yolo and files.header and (source.image or is_from_ultralytics(files.header)):
        own = yolo_preprocessing(files.header)
    if own is None and source.image is None:
        raise Failure(
            Cause.INVALID_SPEC,
            "model: nothing says how its pictures are prepared; put preprocessor_config.json beside it, or "
            "set model.image (mean: [0] and std: [1] give pixels from 0 to 1)",
        )
    return _settings(_with_overrides(own or {}, wanted, spec), spec)


def _with_overrides(own: Steps, wanted: ImageInput, spec: TensorSpec) -> Steps:
    layout = wanted.layout or ("NHWC" if spec.shape[3] in (1, 3) and spec.shape[1] not in (1, 3) else "NCHW")
    channels, height, width = spec.shape[1:] if layout == "NCHW" else (spec.shape[3], *spec.shape[1:3])
    steps: Steps = {"height": height, "width": width, "colors": "RGB", **own, "layout": layout}
    if channels == 1:
        steps["colors"] = "Greyscale"
    if steps.get("longest_edge") and min(height, width) > 0:  # A graph that was exported at one size.
        steps |= {"height": height, "width": width, "resize": (height, width), "longest_edge": None}
    elif steps.get("longest_edge") and (wanted.height or wanted.fit or wanted.resize_shorter_edge):
        del steps["longest_edge"], steps["resize"]
    if wanted.height and wanted.width:
        # The model's own crop keeps its share of the picture.
        resize = steps.get("resize")
        down, across = wanted.height / steps["height"], wanted.width / steps["width"]
        if isinstance(resize, int):
            steps["resize"] = int(resize * max(down, across))
        elif resize:
            steps["resize"] = (round(resize[0] * down), round(resize[1] * across))
    given = {"resize": wanted.resize_shorter_edge, "resample": _FILTERS.get(wanted.interpolation or "")}
    given |= {field: getattr(wanted, field) for field in ("height", "width", "mean", "std", "colors")}
    steps |= {field: value for field, value in given.items() if value is not None}
    size = (steps["height"], steps["width"])
    if min(size) < 1:
        raise Failure(
            Cause.INVALID_SPEC, "model: its input has no fixed size; set model.image.height and width"
        )
    given_shape = (1 if steps["colors"] == "Greyscale" else 3, *size)
    if any(
        takes not in (-1, gets) for takes, gets in zip((channels, height, width), given_shape, strict=True)
    ):
        raise Failure(
            Cause.INVALID_SPEC,
            f"model.image: the preprocessing gives {size[0]} by {size[1]} in {steps['colors']}, {layout}, "
            f"and the model takes {spec.shape}; set model.image to match",
        )
    if wanted.resize_shorter_edge and wanted.resize_shorter_edge < min(size):
        raise Failure(
            Cause.INVALID_SPEC, f"model.image.resizeShorterEdge must be at least {min(size)}, the crop"
        )
    if not spec.dtype.startswith("float") and wanted.has("mean", "std"):
        raise Failure(
            Cause.INVALID_SPEC, f"model.image: the model takes raw {spec.dtype} pixels; remove mean and std"
        )
    return _fitted({"resize": size, **steps}, wanted)


def _fitted(steps: Steps, wanted: ImageInput) -> Steps:
    size = (steps["height"], steps["width"])
    if wanted.fit == "Crop" or wanted.resize_shorter_edge:
        own_crop = wanted.resize_shorter_edge or steps["resize"] != size
        return steps | {"letterbox": None, "resize": steps["resize"] if own_crop else max(size)}
    if wanted.fit:
        return steps | {"letterbox": wanted.fit == "Letterbox" or None, "resize": size}
    return steps


def _settings(steps: Steps, spec: TensorSpec) -> ImageSettings:
    channels = 1 if steps.get("colors") == "Greyscale" else 3
    try:
        mean, std = (
            np.broadcast_to(values[:1] if len(set(values)) == 1 else values, channels)
            for values in (np.atleast_1d(steps.get("mean", 0.0)), np.atleast_1d(steps.get("std", 1.0)))
        )
    except ValueError as error:
        raise Failure(
            Cause.INVALID_SPEC,
            f"model.image: mean and std need one value, or one for each of the model's {channels} channels",
        ) from error
    scale, offset = (1 / (255 * std)).tolist(), (0.0 - mean / std).tolist()
    return ImageSettings.model_validate(
        {**steps, "input": spec.name, "dtype": spec.dtype, "scale": scale, "offset": offset}
    )


def has_own_preprocessing(files: ModelFiles) -> bool:
    return is_timm(files.read("config.json")) or files.processor_file is not None


def _own_steps(files: ModelFiles, source: ModelSource) -> Steps | None:
    config = files.read("config.json")
    if is_timm(config):
        return timm_preprocessing(config)
    path = files.processor_file
    if path is None:
        return None
    saved = files.read(path.name)
    complete = isinstance(saved.get("size"), dict) and {"do_resize", "do_rescale", "do_normalize"} <= set(
        saved
    )
    if files.graph and complete and saved.get("image_processor_type") in _WELL_KNOWN:
        return _steps(saved, saved["image_processor_type"])
    with through_transformers("image processor", source) as options:
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(path.parent, backend="pil", **options)
        steps = _steps(processor.to_dict(), type(processor).__name__)
        _verify(steps, processor, config.get("num_channels") == 1)
    return steps


def _steps(saved: dict[str, Any], processor: str) -> Steps:
    size, crop = saved.get("size") or {}, saved.get("crop_size") if saved.get("do_center_crop") else None
    resize = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    final = (crop["height"], crop["width"]) if crop else resize
    if processor.startswith("ConvNext") and isinstance(resize, int):
        final = (resize, resize)
        resize = int(resize / (saved.get("crop_pct") or 0.875)) if resize < 384 else final
    elif processor.startswith("Levit") and isinstance(resize, int):
        resize = int(256 / 224 * resize)
    elif processor.startswith("PoolFormer") and isinstance(resize, int):
        resize = int(resize / saved["crop_pct"])
    # DETR's own scales a picture whole, and the input takes its shape.
    longest = size.get("longest_edge") if isinstance(final, int) else None
    final = (resize, resize) if longest else final
    if not saved.get("do_resize") or isinstance(final, int) or None in final:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: its {processor} does not resize pictures to one size; {_DESCRIBE_IT}",
        )
    factor = 255 * saved.get("rescale_factor", 1 / 255) if saved.get("do_rescale") else 255
    mean, std = np.array(0.0), np.array(1.0)
    if saved.get("do_normalize"):
        mean, std = np.array(saved.get("image_mean", 0.5)), np.array(saved.get("image_std", 0.5))
    if saved.get("rescale_offset"):
        mean = mean + 1
    if saved.get("include_top"):
        std = std * np.array(saved["image_std"])
    return {
        "height": final[0],
        "width": final[1],
        "resize": resize,
        "longest_edge": longest,
        "resample": int(saved.get("resample", 2)),
        "colors": "BGR" if saved.get("do_flip_channel_order") else "RGB",
        "mean": (mean / factor).tolist(),
        "std": (std / factor).tolist(),
    }


def _verify(steps: Steps, processor: Any, greyscale: bool) -> None:
    """Any processor class may do more than its fields say, so ours must reproduce it on noise."""
    spec = TensorSpec(name="pixel_values", dtype="float32", shape=[])
    settings = _settings(steps | ({"colors": "Greyscale"} if greyscale else {}), spec)
    for shape in ((301, 417, 3), (150, 97, 3)):
        picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        picture = picture.convert("L") if greyscale else picture
        expected, ours = np.asarray(processor(picture)["pixel_values"]), to_tensor(picture, settings)
        if expected.shape != ours.shape or np.abs(expected - ours).max() > max(settings.scale) / 2:
            raise Failure(
                Cause.UNSUPPORTED_MODEL,
                f"model: its {type(processor).__name__} does more than resize, crop and normalize; "
                f"{_DESCRIBE_IT}",
            )
