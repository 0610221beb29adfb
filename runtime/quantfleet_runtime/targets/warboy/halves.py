"""Splits a graph into a head for the NPU and a float tail for the host, and joins the two again."""

from collections.abc import Iterable

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, version_converter

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.calibration.wiring import nested
from quantfleet_runtime.core.engine import session_options
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.quantization.dataflow import Dataflow, Nodes
from quantfleet_runtime.targets.warboy.cut import crossing
from quantfleet_runtime.targets.warboy.graph import MAX_OPSET, pure_inputs, spec_of

_PREFIX = "host/"
"""For the tail's nodes and constants, whose names the head may use too."""


def split(model: onnx.ModelProto, host: Nodes, batch_size: int) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The tail takes all that the head returns, and returns all the model's outputs, in their order."""
    flow = Dataflow(model.graph)
    cut = crossing(flow, host)
    read = list(dict.fromkeys(name for place in sorted(host) for name in flow.reads[place]))
    fixed = [name for name in read if name not in flow.data and flow.producer.get(name) not in host]
    # Grids are often computed from the shapes of tensors that stay on the device.
    computed = [name for name in fixed if name not in flow.constants and name not in cut]
    example = _run(_computing(model, flow, [*cut, *computed]), batch_size)
    described = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(example[name].dtype), example[name].shape
        )
        for name in cut
    ]
    head = _computing(model, flow, cut)
    del head.graph.output[:]
    head.graph.output.extend(described)

    constants = {name: numpy_helper.from_array(example[name]) for name in computed}
    constants |= {name: flow.constants[name] for name in fixed if name in flow.constants}
    given = [value for name, value in flow.inputs.items() if name in read or name in flow.outputs]
    returned = {value.name: value for value in described}
    graph = helper.make_graph(
        [flow.nodes[place] for place in sorted(host)],
        "tail",
        [*described, *given],
        [returned.get(value.name, value) for value in model.graph.output],
        list(constants.values()),
    )
    _keep_names_apart(graph, list(constants))
    _fix_batch(graph, flow.inputs.values(), batch_size)
    return head, _at_heads_opset(_like(model, graph))


def joined(head: onnx.ModelProto, tail: onnx.ModelProto | None) -> onnx.ModelProto:
    """The whole graph, from any form of the head that has kept its outputs."""
    if tail is None:
        return head
    first, second = head.graph, tail.graph
    known = {value.name for value in (*first.input, *first.output)}
    graph = helper.make_graph(
        [*first.node, *second.node],
        first.name,
        [*first.input, *(value for value in second.input if value.name not in known)],
        second.output,
        [*first.initializer, *second.initializer],
        value_info=first.value_info,
    )
    returned = {value.name for value in second.output}
    graph.value_info.extend(value for value in first.output if value.name not in returned)
    return _like(head, graph)


def _computing(model: onnx.ModelProto, flow: Dataflow, tensors: list[str]) -> onnx.ModelProto:
    places = sorted(flow.upstream(flow.producers(tensors)))
    read = {name for place in places for name in flow.reads[place]}
    graph = helper.make_graph(
        [flow.nodes[place] for place in places],
        "head",
        [value for name, value in flow.inputs.items() if name in read],
        [onnx.ValueInfoProto(name=name) for name in tensors],
        [weight for weight in model.graph.initializer if weight.name in read],
    )
    return _like(model, graph)


def _like(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    # Before version 4, every weight had to be an input too.
    version = max(model.ir_version, 4)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=version)


def _run(model: onnx.ModelProto, batch_size: int) -> Tensors:
    """On blank inputs. Running tells every shape, where inference often gives up."""
    specs = [spec_of(value) for value in pure_inputs(model.graph)]
    blank = {spec.name: np.zeros([batch_size, *spec.shape[1:]], spec.dtype) for spec in specs}
    names = [value.name for value in model.graph.output]
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), session_options({}), ["CPUExecutionProvider"]
        )
        return dict(zip(names, session.run(names, blank), strict=True))
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: the part for the NPU does not run at batch size {batch_size} ({error}); check "
            "warboy.batchSize and warboy.cutAt",
        ) from error


def _keep_names_apart(graph: onnx.GraphProto, constants: list[str]) -> None:
    renamed = {name: _PREFIX + name for name in constants}
    for tensor, name in zip(graph.initializer, constants, strict=True):
        tensor.name = renamed[name]
    for place, node in enumerate(graph.node):
        node.name = f"{_PREFIX}{node.op_type}_{place}"
    for node in nested(graph.node):
        node.input[:] = [renamed.get(name, name) for name in node.input]


def _fix_batch(graph: onnx.GraphProto, inputs: Iterable[onnx.ValueInfoProto], size: int) -> None:
    names = {dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim[:1]} - {""}
    for value in (*graph.input, *graph.output):
        for dim in value.type.tensor_type.shape.dim[:1]:
            if dim.dim_param in names:
                dim.dim_value = size


def _at_heads_opset(tail: onnx.ModelProto) -> onnx.ModelProto:
    """furiosa-optimizer raises the head to its own opset, and the joined graph can have only one."""
    if tail.opset_import[0].version == MAX_OPSET:
        return tail
    try:
        return version_converter.convert_version(tail, MAX_OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: the part for the host cannot be converted to opset {MAX_OPSET} ({error}); remove "
            f"optimization.opset, or export it at opset {MAX_OPSET}",
        ) from error
