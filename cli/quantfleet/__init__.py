"""Quantize a model, prove that it is still accurate, and run it.

    result = quantfleet.build("model.yaml", "out")
    if result.passed:
        quantfleet.load("out").predict(text="a fine film")

The names in `__all__` are the API. This package's modules are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from quantfleet_api.failures import Cause, Failure

__all__ = ["BuildResult", "Cause", "Failure", "Model", "Report", "build", "load"]

if TYPE_CHECKING:
    from quantfleet.building import build
    from quantfleet.loading import Model, load
    from quantfleet.results import BuildResult, Report
else:
    # On first use, because every command imports this package, even `quantfleet --help`.
    _MODULES = {
        "build": "building",
        "BuildResult": "results",
        "Report": "results",
        "load": "loading",
        "Model": "loading",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
