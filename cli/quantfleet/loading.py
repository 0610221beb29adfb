"""An artifact in the caller's own process."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantfleet import output_folder
from quantfleet.extras import require_extra
from quantfleet.manifest import StrPath
from quantfleet.results import Report
from quantfleet_api.spec.server import SelfCheck

if TYPE_CHECKING:
    from quantfleet_runtime.serving.in_process import Predictor

_TOLERANCE = SelfCheck().tolerance


class Model:
    """What `load` returns. As a context manager, it closes itself."""

    def __init__(self, name: str, digest: str, report: Report, predictor: "Predictor") -> None:
        self.name = name
        self.digest = digest
        self.report = report
        self._predictor = predictor

    def predict(self, **inputs: Any) -> Any:
        """Takes and answers what a server's /predict does, such as `text="a fine film"`.

        One value gives a dict, and a list gives a list of them. An `image` is a file's path or its bytes.
        The model's own tensors, as arrays or nested lists, give a dict of arrays.
        """
        return self._predictor.predict(inputs)

    def close(self) -> None:
        """Frees the NPU, if the model holds one."""
        self._predictor.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<quantfleet.Model {self.name} {self.digest}>"


def load(folder: StrPath, *, simulate: bool = False, tolerance: float = _TOLERANCE) -> Model:
    """Opens what `build` wrote, after a server's checks: every digest, the verdict and the self-check.

    Args:
        folder: A build's output.
        simulate: Compute an NPU's simulation on the CPU.
        tolerance: As `serving.selfCheck.tolerance`.
    """
    require_extra("serve", "quantfleet.load")
    from quantfleet_runtime.serving.in_process import Predictor  # Needs that extra.

    artifact = Path(folder).absolute()
    name, digest = output_folder.verify(artifact)
    return Model(name, digest, Report(artifact), Predictor(artifact, simulate, tolerance))
