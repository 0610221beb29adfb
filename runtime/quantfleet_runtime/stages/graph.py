"""The stages that every target for ONNX graphs shares, between the store and their folders."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantfleet_runtime.core.artifact import ArtifactInfo
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.gate.comparison import read_comparison
from quantfleet_runtime.stages.searches import KeptSearch
from quantfleet_runtime.store.cache import cache_tag
from quantfleet_runtime.store.manifest import describe, file_digest
from quantfleet_runtime.targets.base import GraphTarget, Stages
from quantfleet_runtime.targets.run import Run
from quantfleet_runtime.targets.serving_artifact import graph_baseline


@dataclass(frozen=True)
class GraphStages(Stages):
    target: GraphTarget

    def prepare(self, run: Run) -> str:
        from quantfleet_runtime.stages.prepare import prepare  # The vendors' images lack what it imports.

        output = run.new_folder("output")
        prepare(run.context, output)
        # Never restored, so nothing has checked the store's copy of the samples: send it again.
        return run.cache.save(cache_tag("prepare", run.request.spec), output, overwrite=True)

    def calibrate(self, run: Run) -> str:
        context, prepared, output = run.context, Prepared(run.pull("prepare")), run.new_folder("output")
        inputs: dict[str, Any] = {
            "target": context.spec.target,
            "simulate": context.simulate,
            "model": describe(prepared.model_folder).digest,
            "samples": file_digest(prepared.samples_file("calibration")),
            "options": self.target.calibration_inputs(context),
        }
        return run.cache(
            "calibrate", inputs, output, lambda: self.target.calibrate(context, prepared, output)
        )

    def quantize(self, run: Run, output: Path) -> ArtifactInfo:
        from quantfleet_runtime.stages.quantize import quantize  # The other stages start faster without it.

        prepared, search = Prepared(run.pull("prepare")), KeptSearch(run)
        context = replace(run.context, baseline=graph_baseline(run, prepared), search=search)
        info = quantize(context, prepared, run.pull("calibrate"), output)
        # After any other failure a retry must search again, and may find a better recipe.
        comparison = read_comparison(output)
        if info.summary.servable or (comparison and comparison.reason == info.verdict):
            search.keep()
        return info
