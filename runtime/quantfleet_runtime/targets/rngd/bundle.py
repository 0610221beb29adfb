"""A bundle of kernels (.fxb) that we did not compile, and whether it fits the model."""

import json
import logging
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.targets.rngd.fxb import Fxb, find_fxb
from quantfleet_runtime.targets.rngd.preflight import Plan

log = logging.getLogger(__name__)

_FIX = "Name a bundle that fits, or remove rngd.kernels to have one found or compiled"


class Unsuitable(Exception):
    """Why no bundle can be taken."""


@dataclass(frozen=True)
class Bundle:
    model: dict[str, Any]
    """What it was compiled for."""
    tensor_parallel_size: int
    pipeline_parallel_size: int
    longest_context: int


def read_bundle(file: Path) -> Bundle:
    """Raises ValueError unless the file is a whole bundle."""
    try:
        with zipfile.ZipFile(file) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} in it is damaged")
            manifest = json.loads(archive.read("manifest.json"))
            kernels = [kernel for kind in manifest["kernels"].values() for kernel in kind]
            if missing := {kernel["file"] for kernel in kernels} - set(archive.namelist()):
                raise ValueError(f"it lacks {min(missing)}")
        contexts = [k["bucket"]["attention"]["attention_size"] for k in kernels if "attention" in k["bucket"]]
        return Bundle(
            dict(manifest["model"]),
            int(manifest["parallel_config"]["tensor_parallel_size"]),
            int(manifest["parallel_config"]["pipeline_parallel_size"]),
            int(max(contexts, default=0)),
        )
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(str(error)) from error
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"it has no manifest.json that we can read ({error})") from error


def bundle_names(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(".fxb")]


def take_bundle(fetched: Path, plan: Plan, scratch: Path, output: Path) -> None:
    """`fetched` is a bundle, or a folder of them, of which the first that fits is copied to `output`."""
    files = sorted(fetched.rglob("*.fxb")) if fetched.is_dir() else [fetched]
    if not files:
        raise Failure(Cause.SOURCE_NOT_FOUND, f"rngd.kernels holds no .fxb file. {_FIX}")
    try:
        shutil.copyfile(first_fitting(files, plan, scratch), output)
    except Unsuitable as why:
        raise Failure(Cause.UNSUPPORTED_OPTIONS, f"rngd.kernels: {why}. {_FIX}") from None


def first_fitting(files: list[Path], plan: Plan, scratch: Path) -> Path:
    fxb, refusals = find_fxb(), []
    for file in files:
        objection = _objection(file, plan) or (fxb and _objection_of_fxb(fxb, file, plan, scratch))
        if not objection:
            log.info("Taking the kernels from %s", file.name)
            return file
        refusals.append(f"{file.name} {objection}")
    raise Unsuitable(". ".join(refusals[:3]) or "there is no .fxb file")


def _objection(file: Path, plan: Plan) -> str | None:
    try:
        bundle = read_bundle(file)
    except ValueError as error:
        return f"is not a bundle: {error}"
    config = plan.config
    model = {
        "architecture": config["architectures"][0],
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        **config,
        **config.get("quantization_config", {"quant_method": None}),
    }
    compiled_for = {"quant_method": None, **bundle.model}
    differences = [
        f"{key} is {json.dumps(value)}, and the model's is {json.dumps(model[key])}"
        for key, value in sorted(compiled_for.items())
        if key in model and value != model[key]
    ]
    if differences:
        return f"is for another model: its {'; its '.join(differences[:4])}"
    if (bundle.tensor_parallel_size, bundle.pipeline_parallel_size) != (plan.tensor_parallel_size, 1):
        return (
            f"has a tensor-parallel size of {bundle.tensor_parallel_size} in {bundle.pipeline_parallel_size} "
            f"pipeline stages, where the build has an rngd.tensorParallelSize of {plan.tensor_parallel_size} "
            "in one"
        )
    if bundle.longest_context < plan.max_model_length:
        return (
            f"takes {bundle.longest_context} tokens, not {plan.max_model_length}; "
            f"set rngd.maxModelLength to {bundle.longest_context}"
        )
    return None


def _objection_of_fxb(fxb: Fxb, file: Path, plan: Plan, scratch: Path) -> str | None:
    if objection := mismatch(fxb, file, {"config.json": json.dumps(plan.config).encode()}, scratch):
        return objection
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        Path(name, "named.fxb").symlink_to(file.resolve())
        inspected = fxb.run("inspect", "named.fxb", folder=Path(name))
    if inspected.status:
        return f"cannot be inspected by fxb: {inspected.error()}"
    in_fp8 = bool(re.search(r"dtype=\S*f8", inspected.output))
    if in_fp8 == plan.bfloat16:
        theirs, ours = ("FP8", "bfloat16") if in_fp8 else ("bfloat16", "FP8")
        return f"has kernels for {theirs} weights, not for {ours}"
    return None


def mismatch(fxb: Fxb, file: Path, model: Mapping[str, bytes], scratch: Path) -> str | None:
    """Why the bundle is not for this compiler, or not for the model that has these files."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        for file_name, content in model.items():
            (folder / file_name).write_bytes(content)
        # `fxb check` compares a model only with the bundles in a cache, so this one gets a cache of its own.
        (folder / "named.fxb").symlink_to(file.resolve())
        added = fxb.run("add", "named.fxb", "--cache-dir=cache", folder=folder)
        if added.status:
            return f"is refused by fxb: {added.error()}"
        checked = fxb.run("check", "./", "--cache-dir=cache", folder=folder)
        if "No compatible" in checked.output:
            return "is for another model, says `fxb check`"
        if checked.status:
            return f"cannot be checked by fxb: {checked.error()}"
        if stale := re.search(r"(\S+ \(\w+\)) — stale", checked.output):
            return f"comes from the compiler {stale[1]}, which is not that of fxb {fxb.version(folder)}"
        if "— match" not in checked.output:
            return f"does not say that it comes from the compiler of fxb {fxb.version(folder)}"
    return None
