"""Every call into furiosa-optimizer and furiosa-quantizer."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.targets.warboy.config import Range
from quantfleet_runtime.targets.warboy.graph import pure_inputs, shape_of

log = logging.getLogger(__name__)

PIXEL_RANGE = (0.0, 1.0)

_METHODS = {
    "MinMax": "MIN_MAX",
    "Entropy": "ENTROPY",
    "Percentile": "PERCENTILE",
    "MSE": "MSE",
    "SQNR": "SQNR",
}
_NEWEST_IR = 9
_PROGRESS_SECONDS = 10


@contextmanager
def _vendor(cause: Cause, what: str) -> Iterator[None]:
    try:
        yield
    except (Failure, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except ImportError as error:
        raise Failure(
            Cause.TOOL_MISSING,
            f"target: Warboy needs Furiosa's SDK ({error}). In a Python 3.10 environment of its own, run "
            "`pip install '.[warboy]'` in a clone of QuantFleet, and set QUANTFLEET_WARBOY_PYTHON to that "
            "interpreter",
        ) from error
    except BaseException as error:  # A panic in the SDK's Rust code is not an Exception.
        raise Failure(cause, f"{what}: {type(error).__name__}: {error}") from error


def optimize(model: onnx.ModelProto, batch_size: int) -> onnx.ModelProto:
    """Fixes every shape. Consumes `model`."""
    # The optimizer takes the first opset for ONNX's own, and refuses a newer file format than it knows.
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", opset))
    model.ir_version = min(model.ir_version, _NEWEST_IR)
    model.DiscardUnknownFields()
    del model.graph.value_info[:]
    shapes = {value.name: [batch_size, *shape_of(value)[1:]] for value in pure_inputs(model.graph)}
    with _vendor(Cause.UNSUPPORTED_MODEL, "model: furiosa-optimizer cannot take this model"):
        from furiosa.optimizer import optimize_model

        logging.getLogger("Furiosa-Optimizer").setLevel(logging.WARNING)
        optimized: onnx.ModelProto = optimize_model(model, shapes)
    return optimized


def calibrate(
    model: onnx.ModelProto, rows: Iterable[Tensors], method: str, symmetric: bool, percentile: float
) -> dict[str, Range]:
    names = [value.name for value in pure_inputs(model.graph)]
    problem = (
        "calibration: furiosa-quantizer failed, as it does when a tensor is always zero or NaN; check "
        "calibration.data, or set warboy.calibrator to QuantFleet. It said"
    )
    with _vendor(Cause.CALIBRATION_FAILED, problem):
        from furiosa.quantizer import CalibrationMethod, Calibrator

        chosen = CalibrationMethod[f"{_METHODS[method]}_{'SYM' if symmetric else 'ASYM'}"]
        calibrator = Calibrator(model, chosen, percentage=percentile)
        reported = time.monotonic()
        for count, row in enumerate(rows, start=1):
            calibrator.collect_data([[row[name] for name in names]])
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                log.info("Calibrating with furiosa-quantizer: %d rows so far", count)
                reported = time.monotonic()
        log.info("furiosa-quantizer is computing %s ranges", chosen.name)
        return {name: (low, high) for name, (low, high) in calibrator.compute_range().items()}


def quantize(
    model: onnx.ModelProto, ranges: Mapping[str, Range], *, uint8_input: bool, pixel_outputs: Sequence[str]
) -> bytes:
    """The compiler's input. It computes in float, so scoring it would measure nothing."""
    with _vendor(Cause.QUANTIZATION_FAILED, "furiosa-quantizer cannot quantize the model"):
        from furiosa import quantizer

        editor = quantizer.ModelEditor(model)
        for name in quantizer.get_pure_input_names(model) if uint8_input else ():
            editor.convert_input_type(name, quantizer.TensorType.UINT8)
        for name in pixel_outputs:
            editor.convert_output_type(name, quantizer.TensorType.UINT8, PIXEL_RANGE)
        return bytes(quantizer.quantize(model, dict(ranges)))
