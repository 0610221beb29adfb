"""RNGD's own stages. Those that need torch are imported when they run, because that takes seconds."""

from pathlib import Path

from quantfleet_api.spec.root import RngdSpec
from quantfleet_runtime.core.artifact import ArtifactInfo
from quantfleet_runtime.targets.base import Stages
from quantfleet_runtime.targets.rngd.calibrate import calibrate
from quantfleet_runtime.targets.run import Run


class Rngd(Stages):
    def prepare(self, run: Run) -> str:
        if _as_published(run):
            from quantfleet_runtime.targets.rngd.as_published import prepare_as_published

            return prepare_as_published(run)
        from quantfleet_runtime.targets.rngd.prepare import prepare_language_model

        return prepare_language_model(run)

    def calibrate(self, run: Run) -> str:
        if _as_published(run):
            return run.cache("calibrate", {}, run.new_folder("output"), lambda: None)
        return calibrate(run)

    def quantize(self, run: Run, output: Path) -> ArtifactInfo:
        if _as_published(run):
            from quantfleet_runtime.targets.rngd.as_published import finish_as_published

            return finish_as_published(run, output)
        from quantfleet_runtime.targets.rngd.finish import finish

        return finish(run, output)


def _as_published(run: Run) -> bool:
    return run.spec(RngdSpec).rngd.as_published


TARGET = Rngd()
