"""The config.json that timm saves, read without importing timm."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quantfleet_api.failures import Cause, Failure

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}


def is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and "pretrained_cfg" in config


def timm_missing(reason: object) -> Failure:
    return Failure(
        Cause.TOOL_MISSING,
        f"model: this is a timm model, and timm cannot be imported here ({reason}); install timm and the "
        "torchvision that was built for your torch, or export the model to ONNX",
    )


def timm_labels(config: dict[str, Any]) -> list[str]:
    names = config.get("label_names")
    if isinstance(names, list):
        return [str(name) for name in names]
    if config.get("num_classes") != 1000:
        return []
    spec = find_spec("timm")
    if spec is None or spec.origin is None:
        raise timm_missing("it is not installed")
    # timm saves no names for ImageNet's classes, and takes any 1,000 unnamed classes to be those.
    info = Path(spec.origin).parent / "data" / "_info"
    lemmas = dict(
        line.split("\t") for line in (info / "imagenet_synset_to_lemma.txt").read_text().splitlines()
    )
    return [lemmas[synset] for synset in (info / "imagenet_synsets.txt").read_text().split()]


def timm_preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    """The fields of `ImageSettings`, with mean and std, that timm's evaluation transform amounts to."""
    saved = config["pretrained_cfg"]
    _, height, width = saved.get("input_size", (3, 224, 224))
    share, mode = saved.get("crop_pct") or 0.875, saved.get("crop_mode") or "center"
    if mode not in ("center", "squash") or (mode == "center" and height != width):
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: timm's crop_mode {mode} at {height} by {width} is not supported; describe the "
            "preprocessing in model.image (height, width, mean and std)",
        )
    return {
        "height": height,
        "width": width,
        "resize": int(height / share) if mode == "center" else (int(height / share), int(width / share)),
        "resample": _FILTERS.get(saved.get("interpolation", "bicubic"), 2),
        "crop_rounding": "Nearest",
        "mean": saved.get("mean", (0.485, 0.456, 0.406)),
        "std": saved.get("std", (0.229, 0.224, 0.225)),
    }
