"""Runs Warboy's stages in the SDK's interpreter, one request per line, so the SDK is imported once."""

import json
import logging
import os
import sys
from logging.handlers import BufferingHandler
from pathlib import Path

from quantfleet_api.failures import Failure
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.stages.quantize import quantize
from quantfleet_runtime.targets import load_target
from tests.support.small_builds import context


def build(folder, prepared, path, options):
    os.environ["PATH"] = path
    folder, prepared = Path(folder), Prepared(Path(prepared))
    calibrated = folder / "calibrated"
    load_target("Warboy").calibrate(context(folder / "a", "Warboy", **options), prepared, calibrated)
    quantize(context(folder / "b", "Warboy", **options), prepared, calibrated, folder / "artifact")


def vendor_ranges(folder, prepared, method, percentile):
    """What a user of Furiosa's calibrator would get by hand."""
    from furiosa.quantizer import CalibrationMethod, Calibrator

    model = Path(folder, "calibrated", "optimized.onnx").read_bytes()
    calibrator = Calibrator(model, CalibrationMethod[method], percentage=percentile)
    for sample in Prepared(Path(prepared)).calibration():
        calibrator.collect_data([list(sample.inputs.values())])
    return calibrator.compute_range()


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The SDK prints.
    handler = BufferingHandler(10_000)
    logging.getLogger("quantfleet_runtime").addHandler(handler)
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            reply = {"result": {"build": build, "vendor_ranges": vendor_ranges}[function](**arguments)}
        except Failure as failure:
            reply = {"failure": [failure.cause, failure.message]}
        reply["warnings"] = [r.getMessage() for r in handler.buffer if r.levelno == logging.WARNING]
        handler.flush()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
