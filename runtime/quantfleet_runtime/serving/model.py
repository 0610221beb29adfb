"""An artifact opened on its device."""

import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.server import Server
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER, ArtifactInfo, read_info, require_servable
from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.core.engine import Engine, open_engine
from quantfleet_runtime.core.tensors import Tensors, collate, split
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.evaluation import run_rows
from quantfleet_runtime.tasks.self_check import recorded_samples

_log = logging.getLogger(__name__)

_ROUNDING = 1e-3
"""How far an answer may move only because another batch size takes other kernels."""
_MAX_THREADS = 4
"""One run gains little from more, so further CPUs go to further workers."""
_NPU_WORKERS = 4
"""Enough that transfers to and from the device overlap with its computing."""


class Model:
    def __init__(
        self,
        artifact: Path,
        info: ArtifactInfo,
        engine: Engine,
        *,
        platform: str,
        workers: int,
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self.artifact = artifact
        self.info = info
        self.engine = engine
        self.platform = platform
        self.workers = workers
        self.close = close
        self.task = load_task(artifact / TASK_FOLDER)

        sizes = {spec.shape[0] if spec.shape else None for spec in engine.inputs}
        declared = next(iter(sizes)) if len(sizes) == 1 else None
        self.has_batch_axis = declared is not None and all(
            spec.shape[:1] in ([declared], [-1]) for spec in engine.outputs
        )
        """Whether rows can be joined and split. Other models take each request as it comes."""
        self.independent_rows = info.execution.independent_rows
        self.fixed_batch_size = info.execution.fixed_batch_size or (declared if declared != -1 else None)
        self._running: dict[int, float] = {}
        self._known_good: Tensors | None = None

    def run(self, inputs: Tensors) -> Tensors:
        """Takes any number of rows, and may be called from several threads."""
        thread = threading.get_ident()
        self._running[thread] = time.monotonic()
        try:
            if self.fixed_batch_size:
                return run_rows(self.engine, inputs, self.info.execution)
            return self.engine.run(inputs)
        finally:
            del self._running[thread]

    def longest_run(self) -> float:
        """For how many seconds the oldest unfinished run has lasted."""
        now = time.monotonic()
        return now - min(self._running.copy().values(), default=now)

    def confirm_batch_axis(self) -> None:
        """A model of bare tensors may use its first axis for time, or mix its rows. Joining callers would
        then give each the others' data, so the self-check's samples are tried together first."""
        joined = self.has_batch_axis and self.independent_rows and self.fixed_batch_size != 1
        if not joined or self.task.inputs or self._rows_stay_apart():
            return
        if self.fixed_batch_size:
            _log.warning("The model's rows affect each other, so every row fills a batch of its own")
            self.independent_rows = False
        else:
            _log.warning("The model's rows affect each other, so every request runs alone and whole")
            self.has_batch_axis = False

    def _rows_stay_apart(self) -> bool:
        task = self.task
        samples = [task.encode(sample.inputs) for sample in recorded_samples(self.artifact)]
        shapes = [[tensor.shape for tensor in sample.tensors.values()] for sample in samples]
        alike = [sample for sample, shape in zip(samples, shapes, strict=True) if shape == shapes[0]]
        alike.append(samples[0])
        try:
            together = split(self.run(collate([sample.tensors for sample in alike], {})), [1] * len(alike))
            return together is not None and all(
                task.distance(task.decode(one, self.run(one.tensors)), task.decode(one, joined)) <= _ROUNDING
                for one, joined in zip(alike, together, strict=True)
            )
        except Exception:  # Engines' errors share no narrower base.
            return False

    def runs_known_input(self) -> bool:
        """Tells a caller's bad tensors from a broken engine."""
        try:
            if self._known_good is None:
                self._known_good = self.task.encode(recorded_samples(self.artifact)[0].inputs).tensors
            self.run(self._known_good)
        except Exception:  # Engines' errors share no narrower base.
            return False
        return True


def open_model(artifact: Path, *, simulate: bool, options: Server, devices: int = 1) -> Model:
    info = read_info(artifact)
    require_servable(info, simulate=simulate)
    if info.target not in ("CPU", "Warboy"):
        raise Failure(
            Cause.ARTIFACT_REFUSED, f"this server runs artifacts for CPU and Warboy, not for {info.target}"
        )
    if info.target == "Warboy" and not simulate:
        from quantfleet_runtime.targets.warboy.engine import WarboyEngine

        workers = options.workers or _NPU_WORKERS * devices
        device = WarboyEngine(artifact, info.summary.processing_elements, devices, workers)
        return Model(artifact, info, device, platform="furiosa_warboy", workers=workers, close=device.close)

    cpus = cpu_limit()
    workers = options.workers or math.ceil(cpus / (options.threads or _MAX_THREADS))
    threads = options.threads or max(1, min(_MAX_THREADS, cpus // workers))
    engine = open_engine(artifact / MODEL, info.execution, threads, workers)
    platform = f"{info.execution.engine.lower()}_onnx" if info.target == "CPU" else "furiosa_warboy_simulated"
    return Model(artifact, info, engine, platform=platform, workers=workers)
