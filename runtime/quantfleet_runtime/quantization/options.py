"""Which approaches a manifest leaves open, and which combinations of options cannot run."""

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.quantization import Quantization
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.quantization.recipe import EQUALIZED, FOUR_BITS

DYNAMIC_TYPES = (
    "MatMul",
    "Gemm",
    "Conv",
    "Attention",
    "LSTM",
    "Gather",
    "EmbedLayerNormalization",
    "Transpose",
)
_STATIC_ONLY = ("format", "activationType", "overrides", "forceQuantize", "equalization")
_EIGHT_BITS = (None, "Int8", "UInt8")
_SATURATION = (
    "OpenVINO gives the same answers on every CPU only with static QDQ graphs that multiply UInt8 "
    "activations by symmetric Int8 weights of reduced range"
)
_FOR_OPENVINO: dict[str, tuple[object, ...]] = {
    "approach": ("Auto", "Static", "None"),
    "format": ("QDQ",),
    "weightType": ("Int8",),
    "activationType": ("UInt8",),
    "reduceRange": (True,),
    "symmetricWeights": (True,),
    "overrides": (),
    "subgraphs": (False,),
}


def asks_for_quantization(spec: BuildSpec) -> bool:
    """Whether the user set something that the float model would not obey."""
    options = spec.quantization
    return options.approach != "Auto" or bool(_quantizing_options(options) or _calibration_choices(spec))


def approaches(spec: BuildSpec) -> list[str]:
    """Static, Dynamic, both or neither. Refuses options that leave no way to quantize."""
    options = spec.quantization
    if options.tuned_ranges:
        raise _refusal("quantization.tunedRanges: applies only with target: Warboy; remove it")
    if options.engine == "OpenVINO" and (obstacle := against_openvino(options)):
        raise _refusal(obstacle)
    if options.approach == "None":
        written = [f"quantization.{name}" for name in _quantizing_options(options)]
        if ignored := written + _calibration_choices(spec):
            raise _refusal(
                f"{ignored[0]}: has no effect with quantization.approach: None; remove one of them"
            )
        return []
    obstacles = {"Static": _against_static(spec), "Dynamic": _against_dynamic(spec)}
    wanted = list(obstacles) if options.approach == "Auto" else [options.approach]
    wanted = ["Static"] if options.engine == "OpenVINO" else wanted
    if possible := [approach for approach in wanted if not obstacles[approach]]:
        return possible
    raise _refusal("; and ".join(obstacles[approach] for approach in wanted))


def against_openvino(options: Quantization) -> str:
    """The first option that OpenVINO cannot obey, as a message."""
    written = options.as_written()
    for name, allowed in _FOR_OPENVINO.items():
        if name in written and written[name] not in allowed:
            return f"quantization.{name}: {_SATURATION}; remove it, or use engine: ONNXRuntime"
    return ""


def can_learn(options: Quantization) -> bool:
    """Whether the weights have the grid that learned rounding knows: Int8, symmetric and by channel."""
    return (
        options.weight_type in (None, "Int8")
        and options.activation_type != "Float8"
        and False not in (options.per_channel, options.symmetric_weights)
        and not (options.overrides or options.min_real_range)
    )


def _quantizing_options(options: Quantization) -> list[str]:
    return [name for name in options.cpu_options() if name != "engine"]


def _calibration_choices(spec: BuildSpec) -> list[str]:
    chosen = {
        "method": spec.calibration.method != "Auto",
        "symmetric": spec.calibration.symmetric is not None,
    }
    return [f"calibration.{name}" for name, is_set in chosen.items() if is_set]


def _against_static(spec: BuildSpec) -> str:
    options = spec.quantization
    types = (options.weight_type, options.activation_type)
    float8 = "Float8" in types
    return _first(
        (
            options.subgraphs,
            "subgraphs: tensors inside a subgraph cannot be calibrated; use approach: Dynamic",
        ),
        (
            options.format == "QOperator" and not set(_types_named(options)) <= set(_EIGHT_BITS),
            "format: QOperator has only 8-bit integer operators; use QDQ, or the types Int8 and UInt8",
        ),
        (
            types == ("UInt8", "Int8"),
            "weightType: no kernel multiplies Int8 activations by UInt8 weights; use Int8 weights",
        ),
        (
            float8 and not set(types) <= {"Float8", None},
            "weightType: Float8 must be the type of both weights and activations; set both, or only one",
        ),
        (
            float8 and (options.per_channel or options.reduce_range or options.symmetric_weights is False),
            "weightType: Float8 is symmetric, with one scale per tensor; remove perChannel, reduceRange and "
            "symmetricWeights",
        ),
        (
            options.per_channel and options.symmetric_weights is False,
            "symmetricWeights: static kernels need one zero point for all channels; remove it or perChannel",
        ),
        (
            options.equalization in EQUALIZED and options.overrides,
            "equalization: rescales tensors and weights; remove it, or quantization.overrides",
        ),
        (
            options.learned_rounding and not can_learn(options),
            "learnedRounding: takes only symmetric Int8 weights per channel, with no overrides or "
            "minRealRange; remove it, or those options",
        ),
        (
            options.smoothing and options.overrides,
            "smoothing: rescales tensors and gives them min-max ranges; remove it, or quantization.overrides",
        ),
    )


def _against_dynamic(spec: BuildSpec) -> str:
    options = spec.quantization
    static_only = (*_STATIC_ONLY, *["learnedRounding"] * bool(options.learned_rounding))
    written = [f"quantization.{name}" for name in options.cpu_options() if name in static_only]
    if unused := [*_calibration_choices(spec), *written]:
        return f"{unused[0]}: applies only to static quantization; remove it, or use approach: Static"
    blockwise = options.weight_type in FOUR_BITS
    supported = ("MatMul",) if blockwise else DYNAMIC_TYPES
    foreign = [name for name in options.operator_types or () if name not in supported]
    return _first(
        (
            options.weight_type in ("Int16", "Float8"),
            f"weightType: {options.weight_type} has no dynamic kernels; use approach: Static",
        ),
        (
            foreign,
            f"operatorTypes: {', '.join(foreign)} cannot be quantized dynamically; choose from "
            f"{', '.join(supported)}, or use approach: Static",
        ),
        (
            blockwise and options.has("per_channel", "reduce_range", "min_real_range", "bias_correction"),
            "weightType: dynamic 4-bit weights are scaled in blocks; remove perChannel, reduceRange, "
            "minRealRange and biasCorrection",
        ),
    )


def _types_named(options: Quantization) -> list[str | None]:
    return [options.weight_type, options.activation_type, *(o.type for o in options.overrides or ())]


def _first(*obstacles: tuple[object, str]) -> str:
    return next((f"quantization.{message}" for present, message in obstacles if present), "")


def _refusal(message: str) -> Failure:
    return Failure(Cause.UNSUPPORTED_OPTIONS, message)
