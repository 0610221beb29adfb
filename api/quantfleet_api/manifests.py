"""Checks manifest files offline, with the verdict that the API server would give."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from quantfleet_api import API_VERSION, GROUP, KIND
from quantfleet_api.crd import Schema, schema_of
from quantfleet_api.kubeyaml import Document, Location, documents
from quantfleet_api.resource import Metadata, QuantizedModel
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import public_uri
from quantfleet_api.spec.root import Spec

_ENVELOPE: dict[Location, tuple[str, ...]] = {
    (): ("apiVersion", "kind", "metadata", "spec", "status"),
    ("metadata",): (
        *("name", "namespace", "labels", "annotations", "generateName", "finalizers", "ownerReferences"),
        *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),
        *("deletionTimestamp", "deletionGracePeriodSeconds"),
    ),
}
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_WORD_RULE = "at most 63 letters, digits, -, _ and ., with a letter or digit at each end"


@dataclass(frozen=True, order=True)
class Problem:
    line: int
    text: str


@dataclass
class Manifests:
    models: list[QuantizedModel] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    others: list[dict[str, Any]] = field(default_factory=list)
    """Objects of other kinds, unchecked."""


def read_manifests(content: bytes, *, local: bool = False) -> Manifests:
    """`local` admits paths in place of URIs."""
    found = Manifests()
    try:
        for document in documents(content):
            _read(document, local, found)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        found.problems.append(Problem(line, f"not valid YAML: {error.problem}{hint}"))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        found.problems.append(Problem(1, f"not YAML in UTF-8 or UTF-16: {str(error).splitlines()[0]}"))
    found.problems.sort()
    return found


def _read(document: Document, local: bool, found: Manifests) -> None:
    value = document.value
    if not isinstance(value, dict):
        found.problems.append(Problem(document.line_of(()), "not a Kubernetes object: it has no kind"))
        return
    kind, version = value.get("kind"), value.get("apiVersion")
    if kind and version and str(kind).lower() != KIND.lower() and not str(version).startswith(GROUP):
        found.others.append(value)
        return
    faults = list(_unknown_envelope_fields(value))
    try:
        written = {k: v for k, v in value.items() if k != "status"}
        if isinstance(metadata := written.get("metadata"), dict):  # A template leaves `labels:` empty.
            written["metadata"] = {k: v for k, v in metadata.items() if v is not None}
        model = QuantizedModel.model_validate(written, context=LOCAL if local else None)
        faults += _metadata_faults(model.metadata)
        if not faults:
            found.models.append(model)
    except ValidationError as error:
        faults += [_explain(detail) for detail in error.errors()]
    for location, text in faults:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
        # The text may quote a value, and ends up in CI logs.
        shown = re.sub(r"\w+://[^\s'\"]+", lambda uri: public_uri(uri[0]), text)
        found.problems.append(Problem(document.line_of(location), f"{path[1:]}: {shown}"))


def _metadata_faults(metadata: Metadata) -> Iterator[tuple[Location, str]]:
    """What the API server asks of every object, beyond the CRD's schema."""
    if not re.fullmatch(_SUBDOMAIN, metadata.name):
        yield ("metadata", "name"), "must have a letter or a digit on both sides of each dot"
    if len(metadata.namespace) > 63 or not re.fullmatch(f"({_DNS_LABEL})?", metadata.namespace):
        yield ("metadata", "namespace"), "must be at most 63 lower-case letters, digits and -"
    for section, keys in (("labels", metadata.labels), ("annotations", metadata.annotations)):
        for key in keys:
            if not re.fullmatch(f"({_SUBDOMAIN}/)?{_WORD}", key if section == "labels" else key.lower()):
                yield ("metadata", section, key), f"the key must be an optional DOMAIN/, then {_WORD_RULE}"
    for key, text in metadata.labels.items():
        if not re.fullmatch(f"({_WORD})?", text):
            yield ("metadata", "labels", key), f"must be {_WORD_RULE}"


def _unknown_envelope_fields(value: dict[str, Any]) -> Iterator[tuple[Location, str]]:
    for location, known in _ENVELOPE.items():
        section = value.get(str(location[0])) if location else value
        for name in section if isinstance(section, dict) else ():
            if name not in known:
                yield (*location, name), _unknown(name, known)


def _explain(error: ErrorDetails) -> tuple[Location, str]:
    location, given, kind = error["loc"], error["input"], error["type"]
    if kind == "rule":
        return (*location, *error["ctx"]["field"].split(".")), error["msg"]
    if kind == "missing":
        return location, "is required"
    if kind == "extra_forbidden":
        return location, _unknown(str(location[-1]), _schema_at(location[:-1]).get("properties", ()))
    if kind == "literal_error":
        choices = [str(choice) for choice in _schema_at(location).get("enum", ())]
        meant = _closest(str(given), choices)
        hint = f"; did you mean {meant}?" if meant else ""
        return location, f"{given!r} is not one of {', '.join(choices) or error['ctx']['expected']}{hint}"
    if kind in ("model_type", "dict_type"):
        names = ", ".join(list(_schema_at(location).get("properties", ()))[:4])
        return location, f"must be a mapping{f' with fields such as {names}' if names else ''}, not {given!r}"
    if location == ("metadata", "name"):
        return location, f"must be at most 253 lower-case letters, digits, - and ., not {given!r}"
    hint = "; put it in quotes" if kind == "string_type" and isinstance(given, int | float) else ""
    return location, f"{re.sub(r'^(Input|String|Value error,) ', '', error['msg'])}, not {given!r}{hint}"


def _unknown(name: str, known: Iterable[str]) -> str:
    if meant := _closest(name, known):
        return f"unknown field; did you mean {meant}?"
    if homes := [path for path in _paths(schema_of(Spec), "spec") if path.endswith(f".{name}")]:
        return f"unknown field; did you mean {' or '.join(homes[:3])}?"
    return f"unknown field; the fields here are {', '.join(known)}"


def _closest(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower().replace("_", ""), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def _schema_at(location: Location) -> Schema:
    fields = {"apiVersion": {"enum": [API_VERSION]}, "kind": {"enum": [KIND]}, "spec": schema_of(Spec)}
    schema: Schema = {"properties": fields}
    for step in location:
        inner = schema.get("items") or schema.get("additionalProperties") or {}
        schema = schema.get("properties", {}).get(step, inner)
    return schema


def _paths(schema: Schema, prefix: str) -> Iterator[str]:
    for name, child in schema.get("properties", {}).items():
        yield f"{prefix}.{name}"
        yield from _paths(child, f"{prefix}.{name}")
