"""Runs one stage: pulls what it reads, and pushes what it writes. Jobs and the CLI both come through here."""

import logging
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import FORMAT_VERSION, JobRequest, Stage, StageResult
from quantfleet_api.profiles import PROFILES
from quantfleet_api.spec.root import BuildSpec, RngdSpec, Spec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.artifact import INFO, read_info, require_servable
from quantfleet_runtime.core.full_disk import is_full_disk
from quantfleet_runtime.core.scratch import scratch_folder
from quantfleet_runtime.stages.graph import GraphStages
from quantfleet_runtime.store import open_store, signatures
from quantfleet_runtime.store.cache import StoreCache, cache_tag
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.targets.base import Stages
from quantfleet_runtime.targets.run import Run

log = logging.getLogger(__name__)


def _stages(run: Run) -> Stages:
    name = run.request.spec.get("target")
    # The whole spec is validated only to refuse a target that this release does not know.
    target = load_target(name if name in PROFILES else run.spec(Spec).target)
    return target if isinstance(target, Stages) else GraphStages(target)


def _quantize(run: Run) -> StageResult:
    request, output = run.request, run.new_folder("output")
    tag = _verdict_tag(request, request.baseline)
    if request.baseline and run.cache.store.resolve(tag) == request.baseline:
        # These inputs made what is serving. If the store has damaged it, this build mends it.
        run.request = request.model_copy(update={"baseline": None})
    if digest := _earlier_revision(run, output) or run.cache.restore(tag, output):
        info = read_info(output)
    elif (info := _stages(run).quantize(run, output)).summary.servable:
        digest = run.cache.save(tag, output)
    else:
        # Under another tag, so that a retry judges again and no later build takes it for a model.
        digest = run.cache.save(f"rejected-{tag}", output)
        return StageResult(cause=Cause.GATE_FAILED, message=info.verdict, digest=digest, summary=info.summary)
    # Once this artifact serves, the same inputs must give it again, or each rebuild would be a rollout.
    run.cache.keep_artifact(_verdict_tag(request, digest), digest)
    return StageResult(digest=digest, summary=info.summary)


def _earlier_revision(run: Run, output: Path) -> str | None:
    """The operator knows an earlier revision by its build ID, which a rebuild in between has changed."""
    if run.request.baseline is None:
        return None
    for digest in run.request.served_before or ():
        if run.cache.store.resolve(tag := _verdict_tag(run.request, digest)) == digest:
            return run.cache.restore(tag, output)
    return None


def _verdict_tag(request: JobRequest, baseline: str | None) -> str:
    """A verdict holds only against the baseline that it was reached with."""
    inputs = {"spec": request.spec, "simulate": request.simulate, "of": request.inputs, "baseline": baseline}
    # Whoever names a folder to compare with wants figures, even if a plain build of these inputs wrote it.
    return cache_tag("quantize", inputs | {"named": request.baseline_repository is not None})


def _import(run: Run) -> StageResult:
    from quantfleet_runtime.stages.importing import import_artifact

    spec, output = run.spec(Spec), run.new_folder("output")
    keys = run.request.trusted_keys or ()
    digest, info = import_artifact(spec, run.request.simulate, run.access, output, run.cache.store, keys)
    return StageResult(digest=digest, summary=info.summary)


def _sign(run: Run) -> StageResult:
    """Of the artifact it reads only the verdict, so nothing of the model's runs beside the key."""
    assert run.access.mounts
    assert run.request.signing_secret
    digest, folder = run.request.inputs["quantize"], run.new_folder("verdict")
    run.cache.store.pull(digest, folder, only={INFO})
    require_servable(info := read_info(folder), simulate=True)
    secret = run.access.mounts / "secret" / run.request.signing_secret
    signatures.sign(run.cache.store, digest, secret, info.summary.unscored)
    log.info("Signed %s", digest)
    return StageResult(digest=digest)


_STAGES: dict[Stage, Callable[[Run], StageResult]] = {
    "prepare": lambda run: StageResult(digest=_stages(run).prepare(run)),
    "calibrate": lambda run: StageResult(digest=_stages(run).calibrate(run)),
    "quantize": _quantize,
    "import": _import,
    "sign": _sign,
}


def run_stage(
    request: JobRequest,
    *,
    credentials: Path | None = None,
    mounts: Path | None = None,
    local_root: Path | None = None,
    volumes: Path | None = None,
) -> StageResult:
    """Every outcome is a result, so that a user always learns the cause."""
    try:
        if request.format_version != FORMAT_VERSION:
            raise Failure(
                Cause.UNKNOWN_FORMAT,
                f"the request has format version {request.format_version}, and this image reads "
                f"{FORMAT_VERSION}; use images of the operator's release",
            )
        with scratch_folder() as scratch:
            access = Access(scratch / "sources", local_root, mounts, volumes)
            access.scratch.mkdir()
            cache = StoreCache(open_store(request.repository, credentials))
            return _STAGES[request.stage](Run(request, cache, access, scratch))
    except Exception as error:
        return StageResult.of(_explain(error, request.stage))


def _explain(error: Exception, stage: Stage) -> Failure:
    if is_full_disk(error):
        return Failure(Cause.DISK_FULL, f"{stage} ran out of disk space: {error}")
    if isinstance(error, Failure):
        return error
    if isinstance(error, ModuleNotFoundError):
        return Failure(Cause.TOOL_MISSING, f"{stage} needs the Python package {error.name}, which is missing")
    if isinstance(error, ValidationError) and error.title in (
        Spec.__name__,
        BuildSpec.__name__,
        RngdSpec.__name__,
    ):
        problem = error.errors()[0]
        return Failure(Cause.INVALID_SPEC, f"spec.{'.'.join(map(str, problem['loc']))}: {problem['msg']}")
    log.error("%s failed", stage, exc_info=error)
    return Failure(Cause.INTERNAL_ERROR, f"{stage} failed: {type(error).__name__}: {error}")
