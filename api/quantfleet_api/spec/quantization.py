"""How ranges are measured and how the model is quantized. `Auto` is searched; the rest is obeyed."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic.alias_generators import to_snake

from quantfleet_api.schema import Rule, Section, excludes
from quantfleet_api.spec.data import DataSource

Method = Literal["Auto", "MinMax", "Entropy", "Percentile", "MSE", "SQNR", "MovingAverage"]
NodeGroup = Literal["LayerNorm", "Gelu", "Residual", "Gather", "Softmax", "Attention"]
_Name = Annotated[str, Field(min_length=1, max_length=512)]


class Calibration(Section):
    data: DataSource
    """Inputs like those that the model will see. Labels are not needed."""
    samples: int = Field(default=128, ge=1, le=100_000)
    """How many rows to calibrate on."""
    seed: int = Field(default=0, ge=0, le=2**31 - 1)
    """Decides which rows are sampled, for calibration and for the gate."""
    method: Method = "Auto"
    """How a tensor's range is chosen from its values. MovingAverage averages each row's minimum and
    maximum. Naming a method asks for static quantization."""
    symmetric: bool | None = None
    """Whether activations are quantized symmetrically around zero."""
    percentile: float = Field(default=99.99, gt=50, le=100)
    """The share of values, in percent, that the Percentile method keeps in range."""

    rules = (
        Rule(
            field="percentile",
            message="applies only with method: Percentile",
            cel="!has(self.percentile) || (has(self.method) && self.method == 'Percentile')",
            holds=lambda c: not c.has("percentile") or c.method == "Percentile",
        ),
    )


class TensorOverride(Section):
    tensor: _Name
    """The name of an activation or a weight in the float graph."""
    type: Literal["Int8", "UInt8", "Int16", "UInt16"] | None = None
    """The type that it is quantized to."""
    symmetric: bool | None = None
    """Whether its range is symmetric around zero."""
    min: float | None = Field(default=None, le=0)
    """The low end of its range, in place of the measured one."""
    max: float | None = Field(default=None, ge=0)
    """The high end of its range, in place of the measured one."""
    scale: list[Annotated[float, Field(gt=0)]] | None = Field(default=None, min_length=1, max_length=65_536)
    """The size of one step, in place of a range: one value, or with `axis` one for each channel."""
    zero_point: list[int] | None = Field(default=None, min_length=1, max_length=65_536)
    """The integer that stands for zero, for each value of `scale`."""
    axis: int | None = Field(default=None, ge=-8, le=7)
    """For a weight: the axis along which each channel has its own scale."""

    rules = (
        Rule(
            field="tensor",
            message="needs something to override: type, symmetric, min, max, scale or axis",
            cel="has(self.type) || has(self.symmetric) || has(self.min) || has(self.max) || has(self.scale)"
            " || has(self.axis)",
            holds=lambda o: o.has("type", "symmetric", "min", "max", "scale", "axis"),
        ),
        Rule(
            field="zeroPoint",
            message="scale and zeroPoint go together: one of each, or with axis one for every channel",
            cel="has(self.scale) == has(self.zeroPoint) && (!has(self.scale)"
            " || (size(self.scale) == size(self.zeroPoint) && (has(self.axis) || size(self.scale) == 1)))",
            holds=lambda o: (
                len(o.scale or ()) == len(o.zero_point or ()) and (o.has("axis") or len(o.scale or ()) <= 1)
            ),
        ),
        excludes("scale", "symmetric min max", "leaves symmetric, min and max without effect; remove them"),
        excludes("axis", "min max", "gives each channel a range of its own; remove min and max"),
        Rule(
            field="max",
            message="must be above min",
            cel="!has(self.min) || !has(self.max) || self.min < self.max",
            holds=lambda o: o.min is None or o.max is None or o.min < o.max,
        ),
    )


def _needs_approach(field: str, approach: str) -> Rule:
    return Rule(
        field=field,
        message=f"applies only with approach: {approach} or Auto",
        cel=f"!has(self.{field}) || !has(self.approach) || self.approach in ['Auto', '{approach}']",
        holds=lambda q: not q.has(to_snake(field)) or q.approach in ("Auto", approach),
    )


class Quantization(Section):
    approach: Literal["Auto", "Static", "Dynamic", "None"] = "Auto"
    """Static uses calibrated ranges, Dynamic measures them on each request, None serves the float model."""
    search_seconds: int = Field(default=480, ge=0, le=86_400)
    """How long the search for a recipe may take. It stops sooner when nothing left can do better, and
    always tries one recipe."""
    engine: Literal["ONNXRuntime", "OpenVINO"] | None = None
    """What runs the model, at the gate and in the pods. Searched when unset. CPU only."""
    format: Literal["QDQ", "QOperator"] | None = None
    """How a static graph is written: float operators between quantize and dequantize nodes (QDQ, when
    unset), or integer operators. CPU only."""
    weight_type: Literal["Int8", "UInt8", "Int16", "Int4", "UInt4", "Float8"] | None = None
    """The type of quantized weights; Int8 when unset. CPU only."""
    activation_type: Literal["UInt8", "Int8", "UInt16", "Int16", "Float8"] | None = None
    """The type of statically quantized activations; UInt8 when unset. CPU only."""
    per_channel: bool | None = None
    """Whether each output channel of a weight has its own scale. Searched when unset. CPU only."""
    reduce_range: bool | None = None
    """Whether weights give up one bit, which is faster on CPUs without VNNI. Searched when unset. CPU
    only."""
    symmetric_weights: bool | None = None
    """Whether weights are quantized symmetrically around zero. When unset, signed types are. CPU only."""
    min_real_range: float | None = Field(default=None, gt=0, le=1000)
    """Narrower ranges are widened to this, which keeps scales away from zero. CPU only."""
    smoothing: bool | None = None
    """Whether activation outliers are scaled down, and the weights of the next matrix product scaled up
    to match. Searched when unset. CPU only."""
    bias_correction: bool | None = None
    """Whether each layer makes up for the mean error that rounding gives it. When unset, it does on the
    CPU, and is searched on Warboy."""
    equalization: Literal["None", "Weights", "Full"] | None = None
    """Evens out the channels of a convolutional network's activations, in static quantization. Weights only
    rescales weights. Full reaches through SiLUs too, and adds a 1x1 depthwise Conv to each. Searched when
    unset."""
    learned_rounding: bool | None = None
    """Whether weights are rounded so that each layer's results change least. Searched when unset. On the
    CPU it covers convolutions, in static quantization."""
    tuned_ranges: bool | None = None
    """Whether the layers that do most harm get ranges of their own, chosen by their effect on the answers.
    Searched when unset. Warboy only."""
    operator_types: list[_Name] | None = Field(default=None, min_length=1, max_length=64)
    """The ONNX operators to quantize, such as MatMul and Conv. Searched when unset. CPU only."""
    include_nodes: list[_Name] | None = Field(default=None, min_length=1, max_length=1024)
    """Quantize only these nodes and those of includeGroups. A `*` matches any text. CPU only."""
    include_groups: list[NodeGroup] | None = Field(default=None, min_length=1, max_length=6)
    """Quantize only these kinds of node and includeNodes. CPU only."""
    exclude_nodes: list[_Name] | None = Field(default=None, max_length=1024)
    """Nodes to keep in float. A `*` matches any text. When unset, the search may keep the most sensitive
    layers in float. CPU only."""
    exclude_groups: list[NodeGroup] | None = Field(default=None, max_length=6)
    """Kinds of node to keep in float. CPU only."""
    overrides: list[TensorOverride] | None = Field(default=None, min_length=1, max_length=256)
    """Settings of single tensors, in static quantization. CPU only."""
    force_quantize: bool | None = None
    """Whether operators that only move values, such as MaxPool and Reshape, are quantized even where their
    input is not: ONNX Runtime's ForceQuantizeNoInputCheck, in static quantization. CPU only."""
    subgraphs: bool | None = None
    """Whether dynamic quantization reaches into the bodies of If, Loop and Scan. CPU only."""

    rules = (
        _needs_approach("format", "Static"),
        _needs_approach("activationType", "Static"),
        _needs_approach("overrides", "Static"),
        _needs_approach("equalization", "Static"),
        _needs_approach("forceQuantize", "Static"),
        _needs_approach("subgraphs", "Dynamic"),
    )

    def cpu_options(self) -> list[str]:
        """The fields that the user set, besides approach and searchSeconds, in the manifest's spelling."""
        return [name for name in self.as_written() if name not in ("approach", "searchSeconds")]
