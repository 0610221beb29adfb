"""Whether a build gives its model the fast pixels or the exact ones.

The prepared task holds the choice, so calibration and the artifact follow it. The gate's float side always
gets the exact pixels.
"""

from pathlib import Path
from typing import Any

from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.artifact import TASK_FOLDER
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.tasks.fast_pixels import suited_jpeg
from quantfleet_runtime.tasks.settings import TaskSettings

FIELD = "model.imagePreprocessing"


def choose_pixels(spec: BuildSpec, prepared: Prepared) -> list[str]:
    """Returns warnings. Of the gate's rows it reads only the headers."""
    settings, pinned = TaskSettings.load(prepared.task_folder), spec.model.image_preprocessing
    if settings.image is None or pinned == "Exact" or (not pinned and spec.quantization.approach == "None"):
        return []
    rows = prepared.gate()
    files = (sample.inputs["image"] for sample in rows)
    suited = sum(isinstance(file, bytes) and suited_jpeg(file, settings.image) is not None for file in files)
    # Otherwise callers' JPEGs would get pixels that the gate has hardly scored.
    is_scored = 2 * suited >= len(rows)
    if pinned or is_scored:
        settings.with_fast_pictures(True).save(prepared.task_folder)
    if pinned and not is_scored:
        return [
            f"{FIELD} is Fast, which applies to only {suited} of the gate's {len(rows)} pictures, so the "
            "gate says little about it; it takes RGB and grey JPEGs, and any filter but Nearest"
        ]
    return []


def recipe_of_pixels(artifact: Path) -> dict[str, Any]:
    """For the report, as a manifest spells it."""
    image = TaskSettings.load(artifact / TASK_FOLDER).image
    return {"model": {"imagePreprocessing": "Fast" if image.fast else "Exact"}} if image else {}
