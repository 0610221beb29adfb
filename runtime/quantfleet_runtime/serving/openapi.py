"""The REST API as an OpenAPI document, and as a page that loads nothing from elsewhere."""

import json
from html import escape
from typing import Any

import msgspec

from quantfleet_api.server import LIVE_PATH, METRICS_PATH, READY_PATH
from quantfleet_runtime.serving.codec import DTYPES
from quantfleet_runtime.serving.search import ROUTES
from quantfleet_runtime.serving.selection import THRESHOLDS, TOP_K
from quantfleet_runtime.serving.service import Service
from quantfleet_runtime.tasks.classification import Classifier

Json = dict[str, Any]

_TEXT: Json = {"type": "string"}
_FLAG: Json = {"type": "boolean"}
_COUNT: Json = {"type": "integer", "minimum": 1}
_SHARE: Json = {"type": "number", "minimum": 0, "maximum": 1}
_FILE: Json = {"schema": {"type": "string", "format": "binary"}}

_ERRORS = {
    "400": "The request is wrong.",
    "404": "No such model or version.",
    "413": "The request is over a limit.",
    "415": "The model does not take this kind of body.",
    "429": "The queue is full.",
    "500": "The engine failed.",
    "503": "The engine is failing its self-check.",
    "504": "The request passed its deadline.",
}


def _object(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "required": list(required), "properties": required | (optional or {})}


def _list(item: Json) -> Json:
    return {"type": "array", "items": item}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _schemas(service: Service) -> Json:
    declared = {"name": _TEXT, "datatype": {"enum": list(DTYPES)}, "shape": _list({"type": "integer"})}
    contents = {
        "data": {
            "type": "array",
            "items": {},
            "description": "Flat, or nested as the shape. Images in base64.",
        },
        "parameters": _object({}, {"binary_data_size": {"type": "integer", "minimum": 0}}),
    }
    requested = _object(
        {"name": _TEXT}, {"parameters": _object({}, {"binary_data": _FLAG, "classification": _COUNT})}
    )
    timeout = {"type": "integer", "minimum": 0, "description": "A shorter deadline, in microseconds."}
    signature = service.signature
    texts = {name: {"oneOf": [_TEXT, _list(_TEXT)]} for name in signature.task_inputs}
    options = {TOP_K: _COUNT} if isinstance(service.task, Classifier) and service.task.classes else {}
    options |= dict.fromkeys(THRESHOLDS if service.task.settings.detection else (), _SHARE)
    return {
        "Tensor": _object(declared, contents),
        "InferenceRequest": _object(
            {"inputs": _list(_ref("Tensor"))},
            {
                "id": _TEXT,
                "outputs": _list(requested),
                "parameters": _object({}, {"binary_data_output": _FLAG, "timeout": timeout, **options}),
            },
        ),
        "InferenceResponse": _object(
            {"model_name": _TEXT, "model_version": _TEXT, "outputs": _list(_ref("Tensor"))}, {"id": _TEXT}
        ),
        "PlainRequest": _object({name: texts[name] for name in signature.required}, texts | options)
        if texts
        else _object({name: _list({}) for name in signature.tensor_inputs}),
        "PlainAnswer": _object({name: {} for name in signature.task_outputs or signature.tensor_outputs}),
        "ServerMetadata": _object({"name": _TEXT, "version": _TEXT, "extensions": _list(_TEXT)}),
        "ModelMetadata": _object(
            {
                "name": _TEXT,
                "versions": _list(_TEXT),
                "platform": _TEXT,
                "inputs": _list(_object(declared)),
                "outputs": _list(_object(declared)),
                "properties": {"type": "object", "additionalProperties": _TEXT},
            }
        ),
        "Error": _object({"error": _TEXT}),
    }


def _answer(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _get(summary: str, schema: Json) -> Json:
    return {"get": {"summary": summary, "responses": {"200": _answer("The answer.", schema)}}}


def _check(summary: str, key: str, **more: Any) -> Json:
    responses = {
        code: _answer(text, _object({key: _FLAG})) for code, text in (("200", "Yes."), ("503", "No."))
    }
    return {"get": {"summary": summary, "responses": responses, **more}}


def _post(summary: str, content: Json, answer: Json) -> Json:
    errors = {code: _answer(text, _ref("Error")) for code, text in _ERRORS.items()}
    body = {"required": True, "content": content}
    responses = {"200": _answer("The answer.", answer), **errors}
    return {"post": {"summary": summary, "requestBody": body, "responses": responses}}


def describe_api(service: Service) -> Json:
    plain: Json = {"application/json": {"schema": _ref("PlainRequest")}}
    if service.signature.required == ["image"]:
        plain |= {"image/jpeg": _FILE, "image/png": _FILE}
    if service.signature.required == ["text"]:
        plain["text/plain"] = {"schema": _TEXT}
    answers = {"oneOf": [_ref("PlainAnswer"), _list(_ref("PlainAnswer"))]}
    protocol = {"application/json": {"schema": _ref("InferenceRequest")}, "application/octet-stream": _FILE}

    paths = {"/predict": _post("Answer plain JSON, text or an image file", plain, answers)}
    for path, route in ROUTES.items():
        if route.task == service.task.name:
            (request,) = msgspec.json.schema(route.request)["$defs"].values()
            body = {"required": True, "content": {"application/json": {"schema": request}}}
            responses = {"200": _answer("The answer.", {}), "default": _answer("That protocol's error.", {})}
            paths[path] = {"post": {"summary": route.summary, "requestBody": body, "responses": responses}}
    version = {"parameters": [{"name": "version", "in": "path", "required": True, "schema": _TEXT}]}
    for suffix, parameters in (("", {}), ("/versions/{version}", version)):
        base = f"/v2/models/{service.name}{suffix}"
        paths[f"{base}/infer"] = _post("Run the model", protocol, _ref("InferenceResponse")) | parameters
        paths[base] = _get("The model's inputs and outputs", _ref("ModelMetadata")) | parameters
        paths[f"{base}/ready"] = _check("Whether the model takes requests", "ready") | parameters
    paths["/v2"] = _get("The server's version and extensions", _ref("ServerMetadata"))
    paths[LIVE_PATH] = _check("Whether the engine works", "live", security=[])
    paths[READY_PATH] = _check("Whether the server takes requests", "ready", security=[])
    exposition = {"200": {"description": "Prometheus's text format."}}
    paths[METRICS_PATH] = {"get": {"summary": "Metrics", "responses": exposition, "security": []}}
    return {
        "openapi": "3.1.0",
        "info": {"title": service.name, "version": service.revision},
        "paths": paths,
        "security": [{"token": []}] if service.token else [],
        "components": {
            "schemas": _schemas(service),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def render_page(api: Json) -> str:
    def folded(title: str, content: Json) -> str:
        return (
            f"<details><summary>{title}</summary><pre>{escape(json.dumps(content, indent=2))}</pre></details>"
        )

    routes = [
        folded(
            f"<code>{method.upper()} {escape(path)}</code> {escape(item[method]['summary'])}", item[method]
        )
        for path, item in api["paths"].items()
        for method in ("get", "post")
        if method in item
    ]
    schemas = [
        folded(f"<code>{name}</code>", schema) for name, schema in api["components"]["schemas"].items()
    ]
    title = escape(api["info"]["title"])
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        "<style>body{font:16px/1.6 system-ui;max-width:60rem;margin:2rem auto;padding:0 1rem}"
        "summary{cursor:pointer}code{font-weight:600}pre{background:#8881;padding:1rem;overflow:auto}</style>"
        f"<h1>{title}</h1><p>Revision {escape(api['info']['version'])}, on the Open Inference Protocol. "
        'For tools: <a href="openapi.json">openapi.json</a>.</p>'
        f"<h2>Routes</h2>{''.join(routes)}<h2>Schemas</h2>{''.join(schemas)}</html>"
    )
