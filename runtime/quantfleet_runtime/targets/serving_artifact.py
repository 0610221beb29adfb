"""The artifact that a quantize stage is judged against, pulled only as far as the comparison needs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import INFO, REPORT, TASK_FOLDER, ArtifactInfo, read_info
from quantfleet_runtime.core.prepared import Prepared, SourcePin
from quantfleet_runtime.gate.comparison import Baseline, Incomparable
from quantfleet_runtime.store import open_store
from quantfleet_runtime.targets.run import Run
from quantfleet_runtime.tasks.settings import TaskSettings

_GONE = (Cause.ARTIFACT_NOT_FOUND, Cause.DIGEST_MISMATCH, Cause.ARTIFACT_REFUSED, Cause.UNKNOWN_FORMAT)
"""Trying again would not help. Any other failure, such as an outage, stops the stage without a verdict."""


class ServingArtifact:
    """Raises `Incomparable` for an artifact that is lost, damaged or of an unknown format."""

    def __init__(self, run: Run, digest: str) -> None:
        elsewhere = run.request.baseline_repository
        self._store = open_store(elsewhere) if elsewhere else run.cache.store
        self.digest, self.folder = digest, run.folder / "baseline"
        with _reading():
            self.files = self._store.manifest(digest).files
            self.pull(lambda path: path == INFO)
            self.info: ArtifactInfo = read_info(self.folder)

    def pull(self, wanted: Callable[[str], bool]) -> None:
        with _reading():
            self._store.pull(self.digest, self.folder, only=set(filter(wanted, self.files)))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        if failure.cause not in _GONE:
            raise
        raise Incomparable(f"its artifact cannot be read ({failure})") from failure


def graph_baseline(run: Run, prepared: Prepared) -> Baseline | None:
    """For a build of an ONNX graph. None where nothing is serving."""
    if (digest := run.request.baseline) is None:
        return None
    try:
        serving = ServingArtifact(run, digest)
        if serving.info.summary.language_model:
            raise Incomparable("it is a language model")
        serving.pull(lambda _: True)
    except Incomparable as why:
        return Baseline(digest, problem=str(why))
    return Baseline(digest, serving.folder, same_float_model=_same_float_model(serving.folder, prepared))


class _Sources(Record):
    sources: dict[str, SourcePin] = Field(default_factory=dict)


def _same_float_model(artifact: Path, prepared: Prepared) -> bool:
    try:
        old = _Sources.model_validate_json((artifact / REPORT).read_bytes()).sources["model"]
        served = TaskSettings.load(artifact / TASK_FOLDER)
    except (OSError, ValueError, KeyError):
        return False
    new, wanted = prepared.provenance().sources["model"], TaskSettings.load(prepared.task_folder)
    # A commit names a whole repository, whose folders may hold different models.
    if old.content != new.content or not (new.content.startswith("sha256:") or old.uri == new.uri):
        return False
    # Targets fix shapes in their own ways, and Warboy may move a picture's scaling into the graph.
    ignored: dict[str, Any] = {"tensors": True, "fixed_batch_size": True}
    if wanted.task == "Tensors":  # Its labels only number the output's values, and older artifacts have none.
        ignored["labels"] = True
    ignored["image"] = {"fast"}  # Part of the recipe. The float model always gets the exact pixels.
    if served.image and served.image.dtype == "uint8":
        ignored["image"] |= {"dtype", "scale", "offset"}
    return served.model_dump(exclude=ignored) == wanted.model_dump(exclude=ignored)
