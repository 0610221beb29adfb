"""The QuantizedModel that a local build is asked for, from a file or a dict."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.manifests import Manifests, read_manifests
from quantfleet_api.resource import QuantizedModel

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Manifest:
    model: QuantizedModel
    others: list[dict[str, Any]]
    """The file's objects of other kinds."""
    folder: Path
    """The file's folder, or the working directory where there is no file."""


def read_manifest(source: StrPath | Mapping[str, Any], name: str | None) -> Manifest:
    if isinstance(source, Mapping):
        where, folder, found = "the manifest", Path.cwd(), _read_dict(source)
        problems = [problem.text for problem in found.problems]
    else:
        where = os.fspath(source)
        folder, found = Path(where).absolute().parent, read_file(where, local=True)
        problems = problem_lines(where, found)
    if problems:
        raise Failure(Cause.INVALID_SPEC, "\n".join(problems))
    chosen = [model for model in found.models if name in (None, model.metadata.name)]
    if len(chosen) == 1:
        return Manifest(chosen[0], found.others, folder)
    names = ", ".join(model.metadata.name for model in found.models)
    advice = f"holds {names}; choose one with --name" if names else "holds no QuantizedModel"
    raise Failure(Cause.INVALID_SPEC, f"{where} {advice}")


def read_file(file: str, local: bool) -> Manifests:
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise Failure(Cause.INVALID_SPEC, f"{file}: cannot read the manifest: {error.strerror}") from error
    return read_manifests(content, local=local)


def problem_lines(file: str, found: Manifests) -> list[str]:
    return [f"{file}:{problem.line}: {problem.text}" for problem in found.problems]


def _read_dict(source: Mapping[str, Any]) -> Manifests:
    """Through JSON, so that a dict gets the checks that a file gets."""
    try:
        content = json.dumps(dict(source), default=os.fspath, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise Failure(Cause.INVALID_SPEC, f"a manifest holds only JSON values and paths: {error}") from error
    return read_manifests(content, local=True)
