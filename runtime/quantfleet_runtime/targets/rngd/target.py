"""RNGD's own stages. Those that need torch are imported when they run, because that takes seconds."""

from pathlib import Path

from quantfleet_runtime.core.artifact import ArtifactInfo
from quantfleet_runtime.targets.base import Stages
from quantfleet_runtime.targets.rngd.calibrate import calibrate
from quantfleet_runtime.targets.run import Run


class Rngd(Stages):
    def prepare(self, run: Run) -> str:
        from quantfleet_runtime.targets.rngd.prepare import prepare_language_model

        return prepare_language_model(run)

    def calibrate(self, run: Run) -> str:
        return calibrate(run)

    def quantize(self, run: Run, output: Path) -> ArtifactInfo:
        from quantfleet_runtime.targets.rngd.finish import finish

        return finish(run, output)


TARGET = Rngd()
