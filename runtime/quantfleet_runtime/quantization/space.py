"""The recipes that a manifest leaves open: where the search starts, and the steps that it may take."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core import openvino_engine
from quantfleet_runtime.quantization import for_openvino
from quantfleet_runtime.quantization.graph import (
    TABLE_TYPES,
    FloatGraph,
    is_layer,
    is_table,
    name_of,
    tensors_of,
)
from quantfleet_runtime.quantization.groups import group_members
from quantfleet_runtime.quantization.learned_weights import learnable
from quantfleet_runtime.quantization.options import DYNAMIC_TYPES, against_openvino, approaches, can_learn
from quantfleet_runtime.quantization.recipe import EQUALIZED, FOUR_BITS, Recipe
from quantfleet_runtime.quantization.selection import float_tail, included, select
from quantfleet_runtime.quantization.subjects import Subjects, fits_in_memory

Step = Callable[[Recipe], Recipe]

_PRODUCTS = ("MatMul", "Gemm", "Gather")
_CONVOLUTIONS = ("Conv", "Relu", "Clip", *_PRODUCTS)
# With these, tensors stay integers from one convolution to the next.
_BETWEEN_CONVOLUTIONS = (
    *("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "Resize"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
)
_METHODS = (("Percentile", 99.999), ("Percentile", 99.99), ("MinMax", 99.99), ("Entropy", 99.99))


def calibrated_tensors(spec: BuildSpec, graph: FloatGraph) -> set[str]:
    """Every tensor that some recipe may need statistics of. Reads only what `calibration_key` returns."""
    key = calibration_key(spec)
    if key["tensors"] == "None":
        return set()
    if key["tensors"] == "LayerInputs":
        return {name_of(node.inputs[0]) for node in graph.nodes if is_layer(node)}
    types = _PRODUCTS + (_CONVOLUTIONS + _BETWEEN_CONVOLUTIONS if _is_convolutional(graph) else ())
    return {
        name
        for node in graph.nodes
        if key["tensors"] == "All" or node.op_type in types or is_layer(node)
        for name in tensors_of(node)
    }


def calibration_key(spec: BuildSpec) -> dict[str, str]:
    """Coarse on purpose, so that trying another method or option does not calibrate again."""
    options, possible = spec.quantization, approaches(spec)
    if "Static" not in possible:
        return {"tensors": "LayerInputs" if possible else "None"}
    unusual = (
        options.include_nodes
        or options.include_groups
        or set(options.operator_types or ()) - {*_PRODUCTS, "Conv"}
    )
    return {"tensors": "All" if unusual else "Usual"}


def starts(spec: BuildSpec, graph: FloatGraph) -> list[Recipe]:
    """Recipes that differ in what runs in integers, and so in speed. The likeliest comes first."""
    possible = approaches(spec)
    order = ("Static", "Dynamic") if _is_convolutional(graph) else ("Dynamic", "Static")
    distinct: dict[tuple[str, ...], Recipe] = {}
    for approach in order:
        if approach in possible:
            for recipe in _operator_sets(_defaults(spec, approach), graph):
                if nodes := select(graph, recipe):
                    described = replace(recipe, has_float_tail=bool(float_tail(graph, recipe)))
                    distinct.setdefault((approach, *map(name_of, nodes)), described)
    return list(distinct.values())


def on_other_engine(spec: BuildSpec, graph: FloatGraph, starts: list[Recipe], seconds: float) -> list[Recipe]:
    """The likeliest static start on OpenVINO, where the float model takes `seconds` for a row.

    A manifest that names a format is left alone, so that a recipe copied from a report gives its model again.
    """
    options = spec.quantization
    is_open = not options.has("engine", "format") and not against_openvino(options)
    if not (is_open and openvino_engine.is_installed() and for_openvino.is_worth_trying(graph, seconds)):
        return []
    return [recipe.but(engine="OpenVINO") for recipe in starts if recipe.static][:1]


def steps(
    spec: BuildSpec, graph: FloatGraph, start: Recipe, subjects: Subjects
) -> Iterator[tuple[str, Step]]:
    """Named changes that may win accuracy at little or no cost in speed, the likeliest first."""
    options, calibration = spec.quantization, spec.calibration
    nodes = select(graph, start)
    method_is_open = start.static and calibration.method == "Auto"
    if method_is_open and _is_convolutional(graph) and fits_in_memory(graph):
        for level in () if options.has("equalization", "overrides") else ("Weights", "Full"):
            yield EQUALIZED[level], partial(_equalized, level=level, subjects=subjects)
        if options.learned_rounding is None and can_learn(start.options) and learnable(graph):
            yield "learned rounding", partial(Recipe.but, learned_rounding=True)
    can_smooth = any(node.op_type in ("MatMul", "Attention") and is_layer(node) for node in nodes)
    if (
        options.smoothing is None
        and can_smooth
        and (method_is_open or not start.static)
        and not options.overrides
    ):
        yield "smoothed", partial(Recipe.but, smoothing=True)
    if options.reduce_range is None and start.options.reduce_range and not start.on_openvino:
        # Not first: it is slower without VNNI, and is only glanced at once another step has done enough.
        yield "full range", partial(Recipe.but, reduce_range=False)
    if _chooses_operators(spec) and any(is_table(node) for node in nodes) and any(map(is_layer, nodes)):
        types = [name for name in start.options.operator_types or () if name not in TABLE_TYPES]
        yield "float tables", partial(Recipe.but, operator_types=types)
    if method_is_open:
        for method, percentile in _METHODS:
            yield f"{method} {percentile}", partial(_with_method, method=method, percentile=percentile)
    if options.per_channel is None and start.options.per_channel:
        yield "per tensor", _per_tensor
    if start.static and calibration.symmetric is None:
        yield "symmetric", partial(replace, symmetric=True)


def may_keep_layers_in_float(spec: BuildSpec) -> bool:
    """Not with a named method, whose harm this would hide by quantizing next to nothing."""
    options = spec.quantization
    return spec.calibration.method == "Auto" and not options.has(
        "include_nodes", "exclude_nodes", "overrides"
    )


def may_fuse_attention(spec: BuildSpec, graph: FloatGraph, recipe: Recipe) -> bool:
    """Only dynamic quantization has a fused kernel. Fusing renames nodes, so none may be named."""
    options = recipe.options
    return (
        not (recipe.static or recipe.blockwise or options.exclude_nodes or options.exclude_groups)
        and _chooses_operators(spec)
        and spec.optimization.enabled
        and not spec.optimization.has("fusions")
        and any(node.op_type == "Softmax" for node in graph.nodes)
    )


def _equalized(recipe: Recipe, level: str, subjects: Subjects) -> Recipe:
    return recipe.but(equalization=level) if subjects.equalizer.adds_something(level) else recipe


def _per_tensor(recipe: Recipe) -> Recipe:
    return recipe if recipe.options.learned_rounding else recipe.but(per_channel=False)


def _with_method(recipe: Recipe, method: str, percentile: float) -> Recipe:
    # Smoothed inputs have min-max ranges whatever the method.
    return recipe if recipe.options.smoothing else replace(recipe, method=method, percentile=percentile)


def _chooses_operators(spec: BuildSpec) -> bool:
    return not spec.quantization.has("operator_types", "include_nodes", "include_groups")


def _defaults(spec: BuildSpec, approach: str) -> Recipe:
    options, calibration = spec.quantization, spec.calibration
    float8 = "Float8" in (options.weight_type, options.activation_type)
    weight_type = options.weight_type or ("Float8" if float8 else "Int8")
    chosen: dict[str, object] = {"weight_type": weight_type, "smoothing": False}
    if approach == "Static":
        chosen |= {"format": "QDQ", "activation_type": "Float8" if float8 else "UInt8"}
    if approach == "Static" or weight_type not in FOUR_BITS:
        chosen["per_channel"] = not float8 and (
            approach == "Dynamic" or options.symmetric_weights is not False
        )
        chosen["bias_correction"] = True
        # Seven-bit weights run at full speed on every x86 CPU, so they are tried first.
        chosen["reduce_range"] = weight_type == "Int8" and options.activation_type in (None, "UInt8", "Int8")
    if not options.has("include_nodes"):
        chosen["exclude_nodes"] = []
    unset = {name: value for name, value in chosen.items() if not options.has(name)}
    wide = options.activation_type in ("Int16", "UInt16", "Float8")
    default_method = "MinMax" if wide or options.smoothing else "MSE"
    method = default_method if calibration.method == "Auto" else calibration.method
    recipe = Recipe(options, method, calibration.percentile, bool(calibration.symmetric))
    return recipe.but(approach=approach, **unset)


def _operator_sets(recipe: Recipe, graph: FloatGraph) -> Iterator[Recipe]:
    options = recipe.options
    if options.operator_types:
        yield recipe
        return
    allowed = included(graph, options)
    nodes = [node for node in graph.all_nodes if allowed is None or node.name in allowed]

    def only(types: tuple[str, ...]) -> Recipe:
        present = {node.op_type for node in nodes if node.op_type != "Gather" or is_table(node)}
        return recipe.but(operator_types=[name for name in dict.fromkeys(types) if name in present])

    convolutional = _is_convolutional(graph)
    if recipe.blockwise:
        yield only(("MatMul",))
    elif not recipe.static:
        spared = ("Transpose",) if convolutional or allowed else ("Transpose", "Conv")
        yield only(tuple(name for name in DYNAMIC_TYPES if name not in spared))
    elif allowed is not None:
        yield only(tuple(node.op_type for node in nodes))
    else:
        sets = [_CONVOLUTIONS + _BETWEEN_CONVOLUTIONS, _CONVOLUTIONS] if convolutional else [_PRODUCTS]
        products = group_members(graph, "Attention")
        if options.exclude_groups is None and any(
            n.name in products and n.op_type == "MatMul" for n in nodes
        ):
            yield from (only(types).but(exclude_groups=["Attention"]) for types in sets)
            yield only(sets[0]).but(exclude_groups=[])
        else:
            yield from (only(types) for types in sets)


def _is_convolutional(graph: FloatGraph) -> bool:
    """A vision transformer's one convolution, which cuts the image into patches, does not count."""
    layers = [node.op_type for node in graph.nodes if is_layer(node)]
    return layers.count("Conv") * 6 >= len(layers) > 0
