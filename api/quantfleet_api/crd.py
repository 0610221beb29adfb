"""The CustomResourceDefinition, generated from the pydantic models."""

import inspect
import json
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from quantfleet_api import GROUP, KIND, PLURAL, VERSION
from quantfleet_api.schema import STORED_DEFAULT
from quantfleet_api.spec.root import Spec
from quantfleet_api.status import Status

Schema = dict[str, Any]

_COLUMNS = (
    ("Target", "string", ".status.target", 0),
    ("Phase", "string", ".status.phase", 0),
    ("Metric", "string", ".status.servingRevision.gate.metric", 1),
    ("Float", "number", ".status.servingRevision.gate.float", 0),
    ("Quantized", "number", ".status.servingRevision.gate.quantized", 0),
    ("KL", "number", ".status.servingRevision.gate.klDivergence", 1),
    ("Ready", "integer", ".status.readyReplicas", 0),
    ("Revision", "string", ".status.servingRevision.name", 1),
    ("Reason", "string", '.status.conditions[?(@.type=="Ready")].reason', 1),
    ("Age", "date", ".metadata.creationTimestamp", 0),
)


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        if rules := getattr(schema["cls"], "rules", ()):
            generated["x-kubernetes-validations"] = [
                {"rule": rule.cel, "message": rule.message, "fieldPath": f".{rule.field}"} for rule in rules
            ]
        return generated

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value


def _structural(node: Schema, definitions: dict[str, Schema]) -> Schema:
    """Rewrites JSON Schema into the subset of OpenAPI 3.0 that a CRD may hold."""
    node = dict(node)
    if reference := node.pop("$ref", None):
        node = {**definitions[reference.rpartition("/")[2]], **node}
    for unsupported in ("title", "$defs", "propertyNames"):
        node.pop(unsupported, None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for bound in ("Minimum", "Maximum"):
        if f"exclusive{bound}" in node:
            node[bound.lower()], node[f"exclusive{bound}"] = node[f"exclusive{bound}"], True
    if isinstance(node.get("additionalProperties"), bool):
        del node["additionalProperties"]
    for child in node.keys() & {"items", "additionalProperties"}:
        node[child] = _structural(node[child], definitions)
    if "properties" in node:
        node["properties"] = {name: _structural(p, definitions) for name, p in node["properties"].items()}
    return _with_default(node)


def _with_default(node: Schema) -> Schema:
    default = node.pop("default", None)
    if "description" in node:
        node["description"] = " ".join(inspect.cleandoc(node["description"]).split())
    if node.pop(next(iter(STORED_DEFAULT)), False):
        node["default"] = {} if isinstance(default, dict) else default
    if isinstance(default, str | int | float) and default != "" and "description" in node:
        node["description"] += f" Default: {default if isinstance(default, str) else json.dumps(default)}."
    return node


def schema_of(model: type[BaseModel]) -> Schema:
    generated = model.model_json_schema(schema_generator=_WithRules)
    return _structural(generated, generated.get("$defs", {}))


def crd() -> Schema:
    root = {
        "type": "object",
        "description": "A model to quantize, gate on accuracy and serve.",
        "required": ["spec"],
        "properties": {
            "spec": {**schema_of(Spec), "description": "What to build and where to serve it."},
            "status": {
                **schema_of(Status),
                "description": "What was built and what is serving.",
                # Without it a new resource has no observedGeneration, and kstatus calls it current.
                "default": {"observedGeneration": -1},
            },
        },
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.serving.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} | ({"priority": priority} if priority else {})
            for name, kind, path, priority in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": root},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["qm"]},
            "versions": [version],
        },
    }


def crd_yaml() -> str:
    # A round trip through JSON unshares the objects, so the YAML has no anchors.
    return yaml.safe_dump(json.loads(json.dumps(crd())), sort_keys=False, width=110)
