"""One way to quantize a model, with nothing left to search."""

from dataclasses import dataclass, replace
from typing import Any

from quantfleet_api.spec.quantization import Quantization
from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.saturation import EXACT_PRODUCTS

FOUR_BITS = ("Int4", "UInt4")
EQUALIZED = {"Weights": "equalized", "Full": "fully equalized"}

_DISABLED = "optimization.disable_specified_optimizers"
# The first would round the weights of a layer that is kept in float between two quantized ones, and with
# one scale for all channels. The second makes a kernel that is slower than the two that it replaces.
_HARMFUL = "WeightBiasQuantization;SkipLayerNormFusion"
# The CPU has no float8 kernels to fuse into, and these two rewrites would take a float8 tensor for one
# that cuts off at zero.
_UNFUSED = {"session.disable_quant_qdq": "1", _DISABLED: f"{_HARMFUL};ReluQuantRewrite;ClipQuantRewrite"}


@dataclass(frozen=True)
class Recipe:
    options: Quantization
    method: str = "MinMax"
    percentile: float = 99.99
    symmetric: bool = False
    fused: bool = False
    """Whether the search fused the attention blocks first."""
    has_float_tail: bool = False
    """For its name only: the graph decides it."""

    @property
    def static(self) -> bool:
        return self.options.approach == "Static"

    @property
    def on_openvino(self) -> bool:
        return self.options.engine == "OpenVINO"

    @property
    def blockwise(self) -> bool:
        """Dynamic 4-bit weights have a scale for each block, and an operator of their own."""
        return not self.static and self.options.weight_type in FOUR_BITS

    @property
    def has_fast_convolutions(self) -> bool:
        """That kernel of ONNX Runtime takes 8-bit activations and symmetric Int8 weights."""
        options = self.options
        return (
            self.static
            and not self.on_openvino
            and (options.weight_type, options.activation_type) in (("Int8", "UInt8"), ("Int8", "Int8"))
            and options.symmetric_weights is not False
        )

    @property
    def kernels(self) -> object:
        """Equal for recipes that differ only in their numbers, and so are equally fast."""
        options = self.options.model_dump(exclude={"learned_rounding", "equalization"})
        return options, self.options.equalization == "Full", self.symmetric

    def but(self, **options: Any) -> "Recipe":
        return replace(self, options=self.options.model_copy(update=options))

    def execution(self) -> Execution:
        config = _UNFUSED if self.options.weight_type == "Float8" else {**EXACT_PRODUCTS, _DISABLED: _HARMFUL}
        engine = self.options.engine or "ONNXRuntime"
        return Execution(engine=engine, session_config=config, independent_rows=self.static)

    def as_written(self) -> dict[str, Any]:
        """The manifest's sections that give this recipe without a search."""
        options = self.options.as_written()
        options.pop("searchSeconds", None)
        if self.fused:
            return {"quantization": options, "optimization": {"fusions": ["Attention"]}}
        if not self.static:
            return {"quantization": options}
        calibration: dict[str, Any] = {"method": self.method, "symmetric": self.symmetric}
        if self.method == "Percentile":
            calibration["percentile"] = self.percentile
        return {"quantization": options, "calibration": calibration}

    @property
    def name(self) -> str:
        options = self.options
        types = options.operator_types or []
        method = f"Percentile {self.percentile:g}" if self.method == "Percentile" else self.method
        words = (
            f"{options.approach} {options.weight_type}",
            "+".join(types) if len(types) <= 3 else f"{len(types)} operator types",
            self.on_openvino and "OpenVINO",
            self.static and options.activation_type != "UInt8" and f"{options.activation_type} activations",
            self.static and method,
            self.symmetric and "symmetric",
            options.format == "QOperator" and "QOperator",
            "blockwise" if self.blockwise else "per channel" if options.per_channel else "per tensor",
            options.reduce_range and "reduced range",
            self.fused and "fused attention",
            options.smoothing and "smoothed",
            EQUALIZED.get(options.equalization or ""),
            options.learned_rounding and "learned rounding",
            self.has_float_tail and "float tail",
            options.exclude_groups and f"float {'+'.join(options.exclude_groups)}",
            options.exclude_nodes and f"{len(options.exclude_nodes)} kept in float",
        )
        return ", ".join(word for word in words if isinstance(word, str) and word)
