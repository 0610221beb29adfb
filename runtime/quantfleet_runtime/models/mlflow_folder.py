"""Where the flavours of an MLflow model keep the files that `save_pretrained` would put in one folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from quantfleet_api.failures import Cause, Failure

DESCRIPTOR = "MLmodel"

_COMPONENTS = ("processor", "feature_extractor", "image_processor", "tokenizer")


def rearranged(descriptor: Path, names: Sequence[str], field: str) -> dict[str, str]:
    """Where each file is, by its name in an ordinary model's folder. No code or pickle is loaded."""
    flavours = _flavours(descriptor, field)
    if "transformers" in flavours:
        folders = _transformers_folders(flavours["transformers"], field)
    elif "sentence_transformers" in flavours:
        folders = ["model.sentence_transformer"]
    elif "config.json" in names or any(name.lower().endswith(".onnx") for name in names):
        return {name: name for name in names}
    else:
        own = [name for name in flavours if name != "python_function"] or flavours
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"{field}: MLflow's flavour {', '.join(own)} cannot be read without running its code; convert "
            "the model to ONNX (for scikit-learn, with skl2onnx), and log that with mlflow.onnx",
        )
    return {
        name.removeprefix(f"{folder}/"): name
        for folder in folders
        for name in names
        if name.startswith(f"{folder}/")
    }


def _flavours(descriptor: Path, field: str) -> dict[str, dict[str, Any]]:
    try:
        flavours = yaml.safe_load(descriptor.read_bytes())["flavors"]
        return {str(name): dict(settings or {}) for name, settings in flavours.items()}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
        message = f"{field}: {DESCRIPTOR} is not YAML that lists the model's flavors; save the model again"
        raise Failure(Cause.INVALID_MODEL, message) from None


def _transformers_folders(flavour: dict[str, Any], field: str) -> list[str]:
    """Of two files with one name, the later folder's counts."""
    weights, adapter = flavour.get("model_binary") or flavour.get("pipeline"), flavour.get("peft_adaptor")
    if not weights and not adapter:
        hub = "@".join(
            str(flavour[key]) for key in ("source_model_name", "source_model_revision") if flavour.get(key)
        )
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"{field}: it was saved with save_pretrained=False, and holds no weights; set uri to hf://{hub}",
        )
    components = ["processor", *(f"components/{name}" for name in _COMPONENTS)]
    return [str(folder) for folder in (weights, adapter, *components) if folder]
