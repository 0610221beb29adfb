"""`quantfleet init --from`: the fields of a manifest, from a config of Optimum or optimum-furiosa."""

import json
from pathlib import Path
from typing import Any

import yaml

from quantfleet_api.failures import Cause, Failure
from quantfleet_cli.optimum import furiosa_config, ort_config, run_config
from quantfleet_cli.optimum.settings import Imported, Settings

__all__ = ["Imported", "read_config"]

_SAVED_AS = ("ort_config.json", "furiosa_config.json")


def read_config(path: Path) -> Imported:
    """Tells the three kinds apart by their keys, since a run config has no usual name."""
    if path.is_dir():
        path = next((path / name for name in _SAVED_AS if (path / name).is_file()), path / _SAVED_AS[0])
    document, imported = _load(path), Imported()
    keys = document.keys() if isinstance(document, dict) else set()
    if keys & {"quantization_approach", "model_name_or_path"}:
        read = run_config.read
    elif keys & {"optimization", "use_external_data_format"}:
        read = ort_config.read
    elif keys >= {"quantization", "calibration"}:
        read = furiosa_config.read
    else:
        message = f"--from: {path} is neither Optimum's run config, nor an {' or a '.join(_SAVED_AS)}"
        raise Failure(Cause.INVALID_SPEC, message)
    settings = Settings(document, path.name, imported.notes)
    settings.ignore("optimum_version", "transformers_version", "output_attentions")
    read(settings, imported)
    settings.name_the_rest()
    return imported


def _load(path: Path) -> Any:
    try:
        content = path.read_bytes()
        return json.loads(content) if path.suffix.lower() == ".json" else yaml.safe_load(content)
    except OSError as error:
        raise Failure(Cause.INVALID_SPEC, f"--from: cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        problem = " ".join(str(error).split())
        raise Failure(Cause.INVALID_SPEC, f"--from: {path} is not valid JSON or YAML ({problem})") from None
