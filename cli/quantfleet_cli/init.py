"""`quantfleet init`: writes a manifest once the model and the data are known to fit together."""

import os
import re
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml

from quantfleet_api import API_VERSION, KIND
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.manifests import read_manifests
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import DataSource, Source, mounted, public_uri
from quantfleet_api.spec.model import ModelSource
from quantfleet_api.spec.root import BuildSpec, RngdSpec
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.graph import GraphHeader
from quantfleet_runtime.models.image_processor import has_own_preprocessing, image_settings
from quantfleet_runtime.models.inspect import TEXT_TASKS, inspect_model
from quantfleet_runtime.models.tokenizer import save_tokenizer
from quantfleet_runtime.stages.context import Access, Context
from quantfleet_runtime.stages.prepare import read_rows
from quantfleet_runtime.stages.splits import Row, split
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.tasks import create_task

_FEWEST_CALIBRATION_ROWS = 32


def init(args: Namespace) -> None:
    if args.output and args.output.exists():
        raise Failure(Cause.INVALID_SPEC, f"{args.output} exists; remove it, or name another file")
    spec: dict[str, Any] = {
        "target": args.target,
        "model": {"uri": _model_uri(args.model), **({"task": args.task} if args.task else {})},
        "calibration": {"data": {"uri": args.data}},
        "gate": {"data": {"uri": args.gate_data}} if args.gate_data else {},
    }
    metadata = {"name": args.name or _name_from(args.model)}
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
    if problems := read_manifests(yaml.safe_dump(manifest).encode(), local=True).problems:
        raise Failure(Cause.INVALID_SPEC, "\n".join(problem.text for problem in problems))
    with tempfile.TemporaryDirectory(prefix="quantfleet-") as scratch:
        sources = [spec["model"], spec["calibration"]["data"], *spec["gate"].values()]
        mounts = (source["uri"] for source in sources if mounted(Source.model_construct(uri=source["uri"])))
        if unseen := next(mounts, None):
            _note(f"nothing was checked, because {public_uri(unseen)} exists only in a cluster")
        elif args.target == "RNGD":
            _fit_language_model(spec, Path(scratch))
        else:
            _fit(spec, Path(scratch))
    for source in sources:
        if "://" not in source["uri"]:
            _note(f"{source['uri']} is a local path; for a cluster, move it to a volume or a bucket")
            if args.output and not Path(source["uri"]).expanduser().is_absolute():
                source["uri"] = os.path.relpath(source["uri"], args.output.parent)
    spec["serving"] = {"replicas": 1}
    text = yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True)
    if args.output:
        args.output.write_text(text, encoding="utf-8")
        _note(f"wrote {args.output}; try it with `quantfleet run {args.output}`")
    else:
        print(text, end="")


def _fit(written: dict[str, Any], scratch: Path) -> None:
    """Fills in the task, the gate's threshold, and a number of calibration rows that the data can spare."""
    spec, access = BuildSpec.model_validate(written, context=LOCAL), Access(scratch, Path.cwd())
    files, settings = inspect_model(spec.model, access)
    written["model"]["task"] = settings.task
    context = Context(spec, True, scratch, access, _no_cache)
    load_target(spec.target).check_build(context, settings.task)
    if files.header:
        _fit_preprocessing(written["model"], files, files.header, scratch)
    task = create_task(settings, scratch)

    def rows(field: str, source: DataSource) -> list[Row]:
        count = spec.calibration.samples + spec.gate.min_samples * 2
        data = read_rows(context, task, field, source, count)
        for warning in data.warnings:
            _note(warning)
        return data.rows

    calibration = rows("calibration.data", spec.calibration.data)
    gate = rows("gate.data", spec.gate.data) if spec.gate.data else None
    spare = (
        len(calibration) if gate else max(len(calibration) - spec.gate.min_samples, _FEWEST_CALIBRATION_ROWS)
    )
    written["calibration"]["samples"] = max(1, min(spare, spec.calibration.samples))
    fitted = BuildSpec.model_validate(written, context=LOCAL)
    if split(fitted, calibration, gate, use_labels=bool(task.metrics)).gate_labelled:
        written["gate"]["maxDropPoints"] = spec.gate.max_drop_points
    else:
        written["gate"]["minAgreementPercent"] = spec.gate.min_agreement_percent


def _fit_language_model(written: dict[str, Any], scratch: Path) -> None:
    """Fetches no weights. Spells out the gate's limits, and drops a calibration that would go unused."""
    from quantfleet_runtime.targets.rngd.prepare import inspect  # Imports torch.

    # So that an unlisted size becomes a line in the manifest, and a note, rather than a refusal.
    spec = RngdSpec.model_validate({**written, "rngd": {"allowNearestEntry": True}}, context=LOCAL)
    found = inspect(spec, True, Access(scratch, Path.cwd()))
    if found.plan.size is None:
        written["rngd"] = spec.rngd.as_written()
    if not found.texts.calibration:
        written["gate"].setdefault("data", written.pop("calibration")["data"])
    limits = {"max_perplexity_increase_percent", "max_kl_divergence", "min_top1_agreement_percent"}
    written["gate"] |= spec.gate.model_dump(by_alias=True, include=limits)
    for warning in (*found.plan.warnings, *found.texts.warnings):
        _note(warning)


def _fit_preprocessing(model: dict[str, Any], files: ModelFiles, header: GraphHeader, scratch: Path) -> None:
    """Unlike a PyTorch model's folder, an ONNX file often comes without its preprocessing."""
    is_image = model["task"] == "ImageClassification"
    if is_image and not has_own_preprocessing(files):
        model["image"] = {"mean": [0], "std": [1]} if header.inputs[0].dtype.startswith("float") else {}
        _note(
            "nothing says how the model's pictures are prepared, so model.image is a guess: set its mean, "
            "std and resizeShorterEdge as in training, or the model will be served with the wrong ones"
        )
    source = ModelSource.model_validate(model, context=LOCAL)
    if is_image:
        image_settings(files, source)
    elif model["task"] in TEXT_TASKS:
        save_tokenizer(files, source, model["task"], scratch / "task")


def _no_cache(*_: Any, **__: Any) -> None:
    raise AssertionError("checking a build runs no step")


def _model_uri(model: str) -> str:
    hub_name = re.fullmatch(r"\w[-.\w]*(/\w[-.\w]*)?(@[-./\w]+)?", model) and not model.endswith(".onnx")
    return f"hf://{model}" if hub_name and not Path(model).exists() else model


def _name_from(model: str) -> str:
    last = re.split(r"[@?]", model.rstrip("/").rpartition("/")[2])[0].removesuffix(".onnx")
    return re.sub(r"[^a-z0-9]+", "-", last.lower())[:63].strip("-") or "model"


def _note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)
