"""One pass over the calibration rows, from which every method's ranges follow.

Runs in Warboy's environment too, so it needs only numpy, onnx and ONNX Runtime.
"""

from quantfleet_runtime.calibration.collector import collect
from quantfleet_runtime.calibration.statistics import Statistics

__all__ = ["Statistics", "collect"]
