"""The stages of `rngd.asPublished`. They run no model, so their verdict holds no gate at all."""

import logging
import shutil
from pathlib import Path

from quantfleet_api.devices import rngds_for
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import ArtifactSummary, LanguageModel, Origin, Unscored
from quantfleet_api.schema import Record
from quantfleet_api.spec.root import RngdSpec
from quantfleet_runtime.core.artifact import CHECKPOINT_FOLDER, FORMAT_VERSION, KERNELS, ArtifactInfo, publish
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.report.templates import write_report
from quantfleet_runtime.store.cache import cache_tag
from quantfleet_runtime.targets.rngd.config import patched_config
from quantfleet_runtime.targets.rngd.families import family_of
from quantfleet_runtime.targets.rngd.fxb import find_fxb, release_of, require_fxb
from quantfleet_runtime.targets.rngd.repository import Repository
from quantfleet_runtime.targets.run import Run

log = logging.getLogger(__name__)

_SUMMARY = "summary.json"
_RECIPE = "as published"
_WARNING = "nobody scored this model: rngd.asPublished serves it without a gate"
_FILES = "that its config, tokenizer and safetensors are there, and each shard is as long as its header says"
_FIT = "that `fxb check` finds its kernels to be for this architecture and this compiler"
_NEVER = (
    "its accuracy: the build never ran it, and compared it with nothing",
    "the values of its weights, and who published them",
    "that a device computes it correctly: pods only probe that it answers",
)


class UnscoredReport(Record):
    """Names here are API: add, but never rename."""

    format_version: int = FORMAT_VERSION
    target: str = "RNGD"
    task: str
    recipe: dict[str, str | int | None]
    unscored: Unscored
    warnings: list[str]
    sources: dict[str, SourcePin]
    versions: dict[str, str]


def prepare_as_published(run: Run) -> str:
    """Makes the whole artifact but for its verdict, because only this Job can reach the sources."""
    spec, simulate, output = run.spec(RngdSpec), run.request.simulate, run.new_folder("output")
    fxb = find_fxb() if simulate else require_fxb()
    version = fxb.version(run.new_folder("fxb")) if fxb else None
    model = Repository(spec.model, run.access, release_of(version))
    kernels = model.kernels(spec.rngd, fxb)
    if simulate:
        _require_simulation(model)
    else:
        (output / KERNELS).symlink_to(kernels.file.resolve())
    pin, bundle = model.pin(), kernels.bundle
    shutil.copytree(model.folder, output / CHECKPOINT_FOLDER, symlinks=True)

    fit = [_FIT]
    unscored = Unscored(checked=[_FILES, *(fit if fxb else ())], not_checked=[*_NEVER, *(() if fxb else fit)])
    shape = LanguageModel(
        devices=rngds_for(bundle.tensor_parallel_size) * bundle.pipeline_parallel_size,
        tensor_parallel_size=bundle.tensor_parallel_size,
        # Unlike furiosa-llm, the simulator does not read it from the kernels.
        max_model_length=spec.rngd.max_model_length or (model.positions if simulate else None),
        release=None if simulate else release_of(version),
    )
    report = UnscoredReport(
        task=model.task,
        recipe={"name": _RECIPE, "kernels": kernels.file.name, **shape.as_dict()},
        unscored=unscored,
        warnings=[_WARNING],
        sources={"model": pin, **({"rngd.kernels": kernels.pin} if kernels.pin else {})},
        versions={"fxb": version} if version else {},
    )
    write_report(output, "unscored.html", report)
    summary = ArtifactSummary(
        task=model.task,
        recipe=_RECIPE,
        unscored=unscored,
        size_bytes=model.checkpoint.size_bytes,
        simulation_only=simulate,
        origin=Origin.of(pin.uri, pin.content),
        language_model=shape,
        warnings=[_WARNING],
    )
    (output / _SUMMARY).write_text(summary.as_json())
    log.warning("%s", _WARNING)
    # Sent in full, so that a rebuild mends whatever the store has damaged.
    return run.cache.save(cache_tag("prepare", run.request.spec), output, overwrite=True)


def _require_simulation(model: Repository) -> None:
    refusal = "rngd.asPublished: only a device can serve this model, so turn the simulation off. "
    if model.task != "TextGeneration":
        raise Failure(Cause.UNSUPPORTED_MODEL, f"{refusal}The simulator only generates text")
    bfloat16 = "quantization_config" not in model.config
    try:
        patched_config(model.config, bfloat16)
        family = family_of(model.config, bfloat16)
    except Failure as failure:
        message = f"{refusal}The simulator runs only the families and formats that a gate can score"
        raise Failure(Cause.UNSUPPORTED_MODEL, message) from failure
    model.checkpoint.check(family.format)


def finish_as_published(run: Run, output: Path) -> ArtifactInfo:
    staged = run.pull("prepare")
    summary = ArtifactSummary.model_validate_json((staged / _SUMMARY).read_bytes())
    (staged / _SUMMARY).unlink()
    assert summary.unscored
    info = ArtifactInfo(target="RNGD", summary=summary, verdict=summary.unscored.in_full())
    publish(info, staged, output)
    return info
