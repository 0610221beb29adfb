"""The kernels that Furiosa publishes beside its own models. They spare a fine-tune hours of compiling."""

import json
import logging
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from quantfleet_api.failures import Failure
from quantfleet_api.spec.data import Source, scheme_of
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.artifact import KERNELS
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.models.listing import read_json
from quantfleet_runtime.sources import fetch
from quantfleet_runtime.store.cache import Cache
from quantfleet_runtime.targets.rngd.bundle import Unsuitable, bundle_names, first_fitting
from quantfleet_runtime.targets.rngd.config import patched_config
from quantfleet_runtime.targets.rngd.families import family_of
from quantfleet_runtime.targets.rngd.kernels import architecture
from quantfleet_runtime.targets.rngd.preflight import Plan

log = logging.getLogger(__name__)

FIELD = "published kernels"
_PIN = "pin.json"


def take_published(plan: Plan, model: Source, access: Access, cache: Cache, output: Path) -> SourcePin:
    """Writes the bundle to `output`, or raises `Unsuitable` with the reason to compile one instead."""
    # The model's Secret may name a mirror and its token. One for another kind of source is not for the Hub.
    secret = {"secretRef": model.secret_ref} if model.secret_ref and scheme_of(model.uri) == "hf" else {}
    reasons = []
    for uri in _addresses(plan):
        try:
            return _take(Source.model_validate({"uri": uri, **secret}), plan, access, cache, output)
        except Unsuitable as why:
            reasons.append(str(why))
    raise Unsuitable(". ".join(reasons))


def _take(source: Source, plan: Plan, access: Access, cache: Cache, output: Path) -> SourcePin:
    with tempfile.TemporaryDirectory(dir=access.scratch) as name:
        kept, own = Path(name, "kept"), replace(access, scratch=Path(name))
        # In the store, so that later fine-tunes need neither the download nor the Hub.
        inputs = {**architecture(plan), "fxb": plan.tools, "published": source.uri}
        cache("kernels", inputs, kept, lambda: _download(source, plan, own, kept))
        shutil.move(kept / KERNELS, output)
        log.info("The kernels are those of %s, so nothing is compiled", source.uri)
        return SourcePin.model_validate_json((kept / _PIN).read_bytes())


def _addresses(plan: Plan) -> list[str]:
    size = family_of(plan.config, plan.bfloat16).listed_size(plan.config)
    if not (plan.size and size):
        raise Unsuitable("Furiosa publishes none for a size that it does not list")
    if plan.tensor_parallel_size != size.tensor_parallel_sizes[0]:
        raise Unsuitable(
            f"Furiosa's have a tensor-parallel size of {size.tensor_parallel_sizes[0]}; "
            "remove rngd.tensorParallelSize to take them"
        )
    if plan.optimization_level != "O3":
        raise Unsuitable("Furiosa's have the level O3; remove rngd.optimizationLevel to take them")
    if not plan.release:
        raise Unsuitable(f"fxb {plan.tools} is of no release that Furiosa publishes for")
    return [f"hf://{name}@v{plan.release.rpartition('.')[0]}" for name in size.published]


def _download(source: Source, plan: Plan, access: Access, folder: Path) -> None:
    try:
        # First, as it is small. A bundle's manifest also names only a part of what its kernels depend on.
        _require_same_architecture(source, plan, access)
        fetched = fetch(source, FIELD, access, bundle_names)
        files = [fetched.path / name for name in fetched.files]
        shutil.copyfile(first_fitting(files, plan, access.scratch), folder / KERNELS)
    except (Failure, OSError) as error:
        why = error.message.removeprefix(f"{FIELD}: ") if isinstance(error, Failure) else error
        raise Unsuitable(f"{source.uri} could not be read: {why}") from error
    (folder / _PIN).write_text(fetched.pin.as_json())


def _require_same_architecture(source: Source, plan: Plan, access: Access) -> None:
    file = fetch(source.model_copy(update={"uri": f"{source.uri}/config.json"}), FIELD, access).path
    config = patched_config(read_json(file, FIELD), plan.bfloat16)
    ours, theirs = architecture(plan), architecture(plan.model_copy(update={"config": config}))
    differences = [
        f"its {key} is {json.dumps(theirs.get(key))}, and the model's is {json.dumps(value)}"
        for key, value in ours.items()
        if theirs.get(key) != value
    ]
    if differences:
        raise Unsuitable(f"{source.uri} is for another model: {'; '.join(differences[:4])}")
