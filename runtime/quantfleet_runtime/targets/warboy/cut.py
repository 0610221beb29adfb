"""Where a graph leaves the NPU: at the tensors that the manifest names, or else before its tail."""

import difflib
from collections import Counter
from dataclasses import replace

import onnx

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.warboy import Warboy
from quantfleet_runtime.quantization.dataflow import Dataflow, Nodes
from quantfleet_runtime.quantization.outcome import OperatorUse, Quantized
from quantfleet_runtime.quantization.tail import find_tail, learned_layers, tail_after

_MOST_LISTED = 12


def host_nodes(options: Warboy, flow: Dataflow) -> Nodes:
    pixels = options.as_pixels(flow.outputs)
    if options.cut_at is None:
        host = find_tail(flow, spared=pixels)
        return host if flow.active - host else set()
    for name in options.cut_at:
        if name not in flow.data or name in flow.inputs:
            raise _unknown(name, flow)
    host = tail_after(flow, options.cut_at) if options.cut_at else set()
    if lost := [name for name in pixels if flow.producer.get(name) in host]:
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f'warboy.cutAt: the host would compute "{lost[0]}", so the device cannot return it as pixels; '
            "remove warboy.cutAt, or name only the device's outputs in warboy.pixelOutputs",
        )
    return host


def crossing(flow: Dataflow, host: Nodes) -> list[str]:
    """What the device returns: the tensors that the host reads, and the outputs that need no host."""
    wanted = {name for place in host for name in flow.reads[place]} & flow.data | set(flow.outputs)
    return [name for name, place in flow.producer.items() if name in wanted and place not in host]


def with_tail(quantized: Quantized, head: onnx.ModelProto, tail: onnx.ModelProto) -> Quantized:
    """Adds to what the report says of the head: where it ends, and what the host does then."""
    counts = dict(Counter(node.op_type for node in tail.graph.node).most_common())
    uses = [OperatorUse(op_type=name, count=count, arithmetic="float") for name, count in counts.items()]
    options = quantized.recipe["warboy"] | {"cutAt": [value.name for value in head.graph.output]}
    layers = len(learned_layers(Dataflow(tail.graph)))
    slow = f"warboy.cutAt leaves {layers} of the model's layers to the host's CPU, which is slow"
    return replace(
        quantized,
        name=f"{quantized.name}, float tail",
        recipe=quantized.recipe | {"warboy": options, "onHost": counts},
        operators=(*quantized.operators, *uses),
        warnings=(*quantized.warnings, slow) if layers else quantized.warnings,
    )


def _unknown(name: str, flow: Dataflow) -> Failure:
    nearest = difflib.get_close_matches(name, sorted(flow.data - set(flow.inputs)), n=3, cutoff=0)
    tail = find_tail(flow)
    found = (
        f"is at {', '.join(crossing(flow, tail)[:_MOST_LISTED])}" if tail else "leaves nothing to the host"
    )
    return Failure(
        Cause.INVALID_SPEC,
        f'warboy.cutAt: the float model computes no tensor "{name}" from its inputs; the nearest are '
        f"{', '.join(nearest)}. Without warboy.cutAt, the cut {found}",
    )
