"""A build with no cluster: the Jobs' stages in turn, with a folder as the store."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from quantfleet import output_folder
from quantfleet.extras import require_extra
from quantfleet.local_sources import local_root, stand_in_volumes
from quantfleet.manifest import Manifest, StrPath, read_manifest
from quantfleet.results import BuildResult, Report
from quantfleet.vendor_python import run_stage_in, warboy_python
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import JobRequest, Stage, StageResult
from quantfleet_api.profiles import image_of, stages_of
from quantfleet_api.spec.root import Spec
from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.core.progress import progress_to
from quantfleet_runtime.core.scratch import scratch_folder
from quantfleet_runtime.store import CACHE_SECONDS
from quantfleet_runtime.store.layout import Layout

log = logging.getLogger(__name__)

_REJECTED = "rejected"


def build(
    manifest: StrPath | Mapping[str, Any] | Manifest,
    output: StrPath,
    *,
    name: str | None = None,
    baseline: StrPath | None = None,
    simulate: bool = False,
    volumes: Mapping[str, StrPath] | None = None,
    cache: bool = True,
    progress: Callable[[str], object] | None = None,
) -> BuildResult:
    """Quantizes a model, judges it, and writes its artifact into the folder `output`.

    A failed gate returns normally, and leaves only the report. Anything else that stops the build raises
    `Failure`.

    Args:
        manifest: A QuantizedModel, as a file's path or as a dict.
        output: A folder. What an earlier build left there is replaced.
        name: Which QuantizedModel, where the file has several.
        baseline: An earlier build's output, to judge the model against.
        simulate: Compile nothing for an NPU. The artifact then runs only as a simulation.
        volumes: The folder that stands for each pvc://CLAIM.
        cache: Whether to read and fill the build cache.
        progress: Called with each line of progress. `print` will do.
    """
    require_extra("build", "quantfleet.build")
    from quantfleet_runtime.stages.pipeline import run_stage  # Needs that extra.

    given = manifest if isinstance(manifest, Manifest) else read_manifest(manifest, name)
    spec, folder = given.model.spec, Path(output)
    output_folder.check_writable(folder)
    with progress_to(progress), scratch_folder() as scratch:
        serving = _baseline(None if baseline is None else Path(baseline), spec)
        store = Layout(_cache_folder() if cache else scratch / "store")
        store.forget_unused(CACHE_SECONDS)
        mounted = stand_in_volumes(scratch / "volumes", volumes or {}, given.others)
        run_here = partial(run_stage, local_root=local_root(given.folder, spec), volumes=mounted)
        result = _run_stages(spec, simulate, store, serving, run_here)
        if not (result.digest and result.summary):
            raise Failure(result.cause or Cause.INTERNAL_ERROR, result.message)
        output_folder.remove_report(folder / _REJECTED)
        if result.cause and baseline is not None and folder.samefile(baseline):
            folder /= _REJECTED  # The baseline stands for what is serving, which a failed change spares.
        output_folder.write(store, result.digest, folder, given.model.metadata.name)
    return BuildResult(
        passed=result.cause is None and not result.summary.unscored,
        reason=read_info(folder).verdict,
        folder=folder,
        digest=None if result.cause else result.digest,
        summary=result.summary,
        report=Report(folder),
    )


def _baseline(folder: Path | None, spec: Spec) -> tuple[str, str] | None:
    """The folder as a store's location, and the digest of its artifact."""
    if folder is None:
        if spec.gate.baseline:
            log.info("gate.baseline does not apply, because no --baseline names an artifact to compare with")
        return None
    if spec.artifact:
        message = "--baseline: spec.artifact is imported as it is, with no rows to compare on; leave it out"
        raise Failure(Cause.INVALID_SPEC, message)
    try:
        _, digest = output_folder.verify(folder)
        passed = read_info(folder).summary.servable
    except Failure as failure:
        raise Failure(failure.cause, f"--baseline: {failure}") from failure
    if not passed:
        raise Failure(
            Cause.ARTIFACT_REFUSED,
            f"--baseline: {folder} holds only the report of a model that failed its gate; name the output "
            "of a build that passed",
        )
    return str(folder.absolute()), digest


def _run_stages(
    spec: Spec,
    simulate: bool,
    store: Layout,
    baseline: tuple[str, str] | None,
    run_here: Callable[[JobRequest], StageResult],
) -> StageResult:
    location, serving = baseline or (None, None)
    stages = stages_of(spec)
    # RNGD's image only adds programs, which its stages look for. Warboy's is another Python.
    vendors = [stage for stage in stages if image_of(spec, stage) == "warboy"]
    run_there = partial(run_stage_in, warboy_python()) if vendors else run_here
    digests: dict[Stage, str] = {}
    for number, stage in enumerate(stages, 1):
        log.info("[%d/%d] %s", number, len(stages), stage)
        request = JobRequest(
            stage=stage,
            spec=spec.build_fields(),
            simulate=simulate,
            repository=store.location,
            inputs=digests,
            baseline=serving,
            baseline_repository=location,
        )
        result = run_there(request) if stage in vendors else run_here(request)
        if result.cause or not result.digest:
            break
        digests[stage] = result.digest
    return result


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantfleet" / "builds"
    folder = Path(os.environ.get("QUANTFLEET_CACHE") or default).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        Layout(folder).tags()
    except Failure as failure:
        raise Failure(
            failure.cause, f"the cache is damaged: {failure}; remove that file, or pass --no-cache"
        ) from failure
    except OSError as error:
        raise Failure(
            Cause.INVALID_SPEC,
            f"cannot create the cache {folder}: {error.strerror}; set QUANTFLEET_CACHE or pass --no-cache",
        ) from error
    return folder
