"""`quantfleet init`: writes a manifest once it has passed the checks of a build."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from quantfleet_api import API_VERSION, KIND
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.manifests import read_manifests
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import MLFLOW, Source, mounted, public_uri
from quantfleet_api.spec.gate import Baseline
from quantfleet_api.spec.root import BuildSpec, RngdSpec
from quantfleet_cli.optimum import Imported, read_config
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.scratch import scratch_folder
from quantfleet_runtime.gate.criterion import least_agreement
from quantfleet_runtime.models.detector import is_from_ultralytics
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.image_processor import has_own_preprocessing
from quantfleet_runtime.stages.intake import take_inputs, take_model, try_model
from quantfleet_runtime.stages.rows import split_rows
from quantfleet_runtime.stages.splits import Splits
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks import task_class
from quantfleet_runtime.tasks.base import Task

_FEWEST_CALIBRATION_ROWS = 32
_MAX_CLASS_DROP_POINTS = 10
_CLASSIFIERS = ("TextClassification", "TokenClassification", "ImageClassification")


def init(args: Namespace) -> None:
    if args.output and args.output.exists():
        raise Failure(Cause.INVALID_SPEC, f"{args.output} exists; remove it, or name another file")
    imported = read_config(args.config) if args.config else Imported()
    spec = _written(args, imported)
    for note in imported.notes:
        _note(note)
    metadata = {"name": args.name or _name_from(spec["model"]["uri"])}
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
    if problems := read_manifests(yaml.safe_dump(manifest).encode(), local=True).problems:
        raise Failure(Cause.INVALID_SPEC, "\n".join(problem.text for problem in problems))
    with scratch_folder() as scratch:
        sources = list(filter(None, [spec["model"], spec["calibration"]["data"], spec["gate"].get("data")]))
        mounts = (source["uri"] for source in sources if mounted(Source.model_construct(uri=source["uri"])))
        if unseen := next(mounts, None):
            _note(f"nothing was checked, because {public_uri(unseen)} exists only in a cluster")
            if imported.pixel_outputs:
                _note("not carried over: normalized_pixel_outputs; name those outputs in warboy.pixelOutputs")
            if spec["model"].get("task") in _CLASSIFIERS:
                spec["gate"]["maxClassDropPoints"] = _MAX_CLASS_DROP_POINTS
        elif spec["target"] == "RNGD":
            _fit_language_model(spec, scratch)
        else:
            _fit(spec, scratch, imported.pixel_outputs)
    for source in sources:
        if "://" not in source["uri"] and not source["uri"].startswith(MLFLOW):
            _note(f"{source['uri']} is a local path; for a cluster, move it to a volume or a bucket")
            if args.output and not Path(source["uri"]).expanduser().is_absolute():
                source["uri"] = os.path.relpath(source["uri"], args.output.parent)
    spec["gate"]["baseline"] = Baseline().model_dump(by_alias=True)
    spec["serving"] = {"replicas": 1}
    text = yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True)
    if args.output:
        args.output.write_text(text, encoding="utf-8")
        _note(f"wrote {args.output}; try it with `quantfleet run {args.output}`")
    else:
        print(text, end="")


def _written(args: Namespace, imported: Imported) -> dict[str, Any]:
    """The arguments, over what `--from` gave."""
    given = imported.spec
    model, calibration, gate = (given.pop(name, {}) for name in ("model", "calibration", "gate"))
    if args.data and "data" in calibration:
        imported.notes.append(f"--data replaces {calibration['data']['uri']}, with its splits and columns")
        gate.pop("data", None)
    for section, uri in ((calibration, args.data), (gate, args.gate_data)):
        section.update({"data": {"uri": uri}} if uri else {})
    uri = args.model or model.get("uri")
    missing = [what for what, has in (("the float model", uri), ("--data", "data" in calibration)) if not has]
    if missing:
        why = f", which {args.config} does not name" if args.config else ""
        raise Failure(Cause.INVALID_SPEC, f"init needs {' and '.join(missing)}{why}; see `init --help`")
    own_target = given.pop("target", "CPU")
    if args.target not in (None, own_target):
        fusions = given.get("optimization", {}).pop("fusions", None)
        dropped = {
            "quantization": given.pop("quantization", None),
            "warboy": given.pop("warboy", None) or imported.pixel_outputs,
            "optimization.fusions": fusions,
        }
        for name in filter(dropped.get, dropped):
            imported.notes.append(f"not carried over: the options of {name}, which are for {own_target}")
        imported.pixel_outputs = []
    return {
        "target": args.target or own_target,
        "model": model | {"uri": _model_uri(uri)} | ({"task": args.task} if args.task else {}),
        "calibration": calibration,
        **given,
        "gate": gate,
    }


def _fit(written: dict[str, Any], scratch: Path, pixel_outputs: Sequence[int]) -> None:
    """Fills in the task, the gate's limits, and a number of calibration rows that the data can spare."""

    def context() -> Context:
        spec = BuildSpec.model_validate(written, context=LOCAL)
        return Context(spec, True, scratch, Access(scratch, Path.cwd()), _no_cache)

    defaults = context().spec
    model = take_model(context())
    written["model"]["task"] = model.described.task
    _guess_preprocessing(written["model"], model.files)
    if pixel_outputs:
        _name_pixel_outputs(written, model.described.outputs, pixel_outputs)
        model = take_model(context())
    given = take_inputs(context(), model)
    if given.data[-1].could_search:
        written["gate"]["metric"] = "ndcg"
        given = take_inputs(context(), model)

    def fit_rows(task: Task) -> Splits:
        spare = len(given.data[0].rows)
        if not defaults.gate.data:
            spare = max(spare - defaults.gate.min_samples, _FEWEST_CALIBRATION_ROWS)
        written["calibration"]["samples"] = max(1, min(spare, defaults.calibration.samples))
        return split_rows(context().spec, task, given.data)

    fit_rows(given.task)  # As in a build, too few rows are refused before the model is loaded.
    splits = fit_rows(try_model(context(), given))
    if splits.gate_labelled:
        written["gate"]["maxDropPoints"] = defaults.gate.max_drop_points
    else:
        written["gate"]["minAgreementPercent"] = least_agreement(defaults.gate, given.task)
    # A bare graph has classes only where its rows have labels.
    if model.described.labels and (splits.gate_labelled or not model.described.tensors):
        written["gate"]["maxClassDropPoints"] = _MAX_CLASS_DROP_POINTS
    for warning in (*given.warnings(), *splits.warnings):
        _note(warning)


def _fit_language_model(written: dict[str, Any], scratch: Path) -> None:
    """Fetches no weights. Spells out the gate's limits, and drops a calibration that would go unused."""
    from quantfleet_runtime.targets.rngd.prepare import inspect  # Imports torch.

    # So that an unlisted size becomes a line in the manifest, and a note, rather than a refusal.
    spec = RngdSpec.model_validate({**written, "rngd": {"allowNearestEntry": True}}, context=LOCAL)
    found = inspect(spec, True, Access(scratch, Path.cwd()))
    _ = found.model.shards
    if found.plan.size is None:
        written["rngd"] = spec.rngd.as_written()
    if not found.texts.calibration:
        written["gate"].setdefault("data", written.pop("calibration")["data"])
    limits = {"max_perplexity_increase_percent", "max_kl_divergence", "min_top1_agreement_percent"}
    written["gate"] |= spec.gate.model_dump(by_alias=True, include=limits)
    for warning in (*found.model.warnings, *found.plan.warnings, *found.texts.warnings):
        _note(warning)


def _guess_preprocessing(model: dict[str, Any], files: ModelFiles) -> None:
    """Unlike a PyTorch model's folder, an ONNX file often comes without its preprocessing."""
    if not files.header or has_own_preprocessing(files):
        return
    if model["task"] == "ObjectDetection" and is_from_ultralytics(files.header):
        return
    if "image" in task_class(model["task"]).model_fields:
        model["image"] = {"mean": [0], "std": [1]} if files.header.inputs[0].dtype.startswith("float") else {}
        _note(
            "nothing says how the model's pictures are prepared, so model.image is a guess: set its mean, "
            "std and resizeShorterEdge as in training, or the model will be served with the wrong ones"
        )


def _name_pixel_outputs(written: dict[str, Any], outputs: Sequence[str], positions: Sequence[int]) -> None:
    if not all(0 <= position < len(outputs) for position in positions):
        raise Failure(
            Cause.INVALID_SPEC,
            f"--from: normalized_pixel_outputs is {positions}, and the outputs are {', '.join(outputs)}",
        )
    written.setdefault("warboy", {})["pixelOutputs"] = [outputs[position] for position in positions]


def _no_cache(*_: Any, **__: Any) -> None:
    raise AssertionError("checking a build runs no step")


def _model_uri(model: str) -> str:
    hub_name = re.fullmatch(r"\w[-.\w]*(/\w[-.\w]*)?(@[-./\w]+)?", model) and not model.endswith(".onnx")
    return f"hf://{model}" if hub_name and not Path(model).exists() else model


def _name_from(model: str) -> str:
    model = model.split("/")[1] if model.startswith(MLFLOW) else model
    last = re.split(r"[@?]", model.rstrip("/").rpartition("/")[2])[0].removesuffix(".onnx")
    return re.sub(r"[^a-z0-9]+", "-", last.lower())[:63].strip("-") or "model"


def _note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)
