"""Where a build with no cluster finds what a manifest names."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantfleet.manifest import StrPath
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import scheme_of
from quantfleet_api.spec.root import Spec

_NAME = re.compile(r"(?!\.\.?$)[-._a-zA-Z0-9]+")


def local_root(folder: Path, spec: Spec) -> Path:
    """The manifest's folder, unless more of its relative paths exist from the working directory."""
    paths = [source.uri for source in spec.sources() if scheme_of(source.uri) == "file"]
    roots = (folder, Path.cwd())
    return max(roots, key=lambda root: sum((root / path).exists() for path in paths))


def stand_in_volumes(folder: Path, claims: Mapping[str, StrPath], objects: Sequence[dict[str, Any]]) -> Path:
    """Lays out `--volume` folders, and the ConfigMaps of the manifest's file, as a Job would see them."""
    (folder / "pvc").mkdir(parents=True)
    for claim, path in claims.items():
        if not _NAME.fullmatch(claim) or not path or not Path(path).is_dir():
            raise Failure(
                Cause.INVALID_SPEC, f"--volume {claim}={path}: write CLAIM=DIR, with a folder that exists"
            )
        (folder / "pvc" / claim).symlink_to(Path(path).resolve())
    for config_map in (found for found in objects if found["kind"] == "ConfigMap"):
        try:
            _write(config_map, folder / "configmap")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Failure(
                Cause.INVALID_SPEC, f"a ConfigMap in the manifest's file is not valid: {error}"
            ) from error
    return folder


def _write(config_map: dict[str, Any], folder: Path) -> None:
    name = config_map["metadata"]["name"]
    files = {key: text.encode() for key, text in (config_map.get("data") or {}).items()}
    files |= {key: base64.b64decode(text) for key, text in (config_map.get("binaryData") or {}).items()}
    if wrong := [part for part in (name, *files) if not _NAME.fullmatch(part)]:
        raise ValueError(f"{wrong[0]} may hold only letters, digits, -, _ and .")
    (folder / name).mkdir(parents=True, exist_ok=True)
    for key, content in files.items():
        (folder / name / key).write_bytes(content)
