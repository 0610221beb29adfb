"""Bringing a newer graph down to opset 13, which is Warboy's, where ONNX's own converter mostly gives up.

An operator that opset 13 lacks is replaced by the body that defines it in the standard. One that has only
changed its form goes through `older_forms`. Whatever is then left over is refused by name.
"""

from typing import Any

import onnx
import onnx_ir as ir
from onnx import defs
from onnx_ir.passes import common as passes

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.models.older_forms import OLDER_FORMS, NoOlderFormError

OPSET = 13

_NEWER_VALUES = {"mode": "wrap", "coordinate_transformation_mode": "half_pixel_symmetric"}
"""Of attributes that opset 13 has too."""


def lower(model: ir.Model) -> None:
    from onnxscript import optimizer

    own = model.opset_imports[""]
    passes.InlinePass()(model)
    while True:  # A body may use other new operators.
        passes.NameFixPass()(model)
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        # What was an attribute is now often an input, which must be a constant to become one again.
        optimizer.fold_constants_ir(model, onnx_shape_inference=True)
        passes.RemoveUnusedNodesPass()(model)
        if not [node for node in _standard_nodes(model) if _call_body(model, node, own)]:
            break
        passes.InlinePass()(model)
    for node in _standard_nodes(model):
        try:
            if older_form := OLDER_FORMS.get(node.op_type):
                older_form(node)
            if node.graph:
                _drop_defaults(node, own)
        except NoOlderFormError as error:
            place = f' (node "{node.name}")' if node.name else ""
            raise Failure(
                Cause.UNSUPPORTED_MODEL,
                f"model: its {node.op_type}{place} has no form in ONNX opset {OPSET}{error.detail}; export "
                f"the model without it, or build it at opset {own} for target: CPU",
            ) from None
    model.opset_imports[""] = OPSET
    for node in _standard_nodes(model):
        node.version = OPSET
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    passes.NameFixPass()(model)


def _standard_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if not node.domain]


def _call_body(model: ir.Model, node: ir.Node, opset: int) -> bool:
    """Turns a new operator into a call of a function, if the standard defines it by one."""
    if defs.has(node.op_type, OPSET) or node.op_type in OLDER_FORMS or not defs.has(node.op_type, opset):
        return False
    schema = defs.get_schema(node.op_type, opset)
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.type:
            node.attributes[name] = ir.serde.deserialize_attribute(attribute.default_value)
    body = _body(schema, node, opset)
    if not body.node:
        return False
    body.domain, body.name = "lowered", f"{node.op_type}{len(model.functions)}"
    del body.opset_import[:], body.output[len(node.outputs) :]
    body.opset_import.append(onnx.helper.make_opsetid("", opset))
    function = ir.serde.deserialize_function(body)
    for inner in function:
        inner.name = f"{node.name or node.op_type}/{inner.op_type}"
    model.functions[function.identifier()] = function
    node.domain, node.op_type = body.domain, body.name
    return True


def _body(schema: Any, node: ir.Node, opset: int) -> onnx.FunctionProto:
    """Empty where there is none. ONNX's type hints for a schema leave these members out."""
    if versions := [version for version in schema.function_opset_versions if version <= opset]:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(max(versions)))
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    if not versions or any(value and value.type is None for value in node.inputs):
        return onnx.FunctionProto()
    types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
    return onnx.FunctionProto.FromString(
        schema.get_context_dependent_function_with_opset_version(
            max(versions),
            ir.serde.serialize_node(node).SerializeToString(),
            [one.SerializeToString() for one in types],
        )
    )


def _drop_defaults(node: ir.Node, opset: int) -> None:
    """A new attribute's default is what the operator did before it."""
    if not defs.has(node.op_type, OPSET):
        raise NoOlderFormError
    old, new = (defs.get_schema(node.op_type, version) for version in (OPSET, opset))
    for name, attribute in list(node.attributes.items()):
        if name in old.attributes and attribute.value != _NEWER_VALUES.get(name):
            continue
        default = new.attributes[name].default_value if name in new.attributes else onnx.AttributeProto()
        is_default = default.type and ir.serde.deserialize_attribute(default).value == attribute.value
        if not is_default and not (name == "dilations" and set(attribute.value) == {1}):
            raise NoOlderFormError(f"{name}={attribute.value}")
        del node.attributes[name]
    if len(node.inputs) > old.max_input:
        if any(node.inputs[old.max_input :]):
            raise NoOlderFormError(f"the input {new.inputs[old.max_input].name}")
        node.resize_inputs(old.max_input)
