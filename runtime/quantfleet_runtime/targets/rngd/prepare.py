"""A language model's prepare stage: everything that needs the model as it was given.

Only this Job can reach the sources, and a float model may be 140 GB. So it is converted and run here. The
store gets just the FP8 weights, which the artifact shares, and what the gate needs of the float answers.
"""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.root import RngdSpec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.artifact import CHECKPOINT_FOLDER, KERNELS
from quantfleet_runtime.sources import fetch
from quantfleet_runtime.store.cache import cache_tag
from quantfleet_runtime.store.manifest import describe, file_digest
from quantfleet_runtime.targets.rngd import published
from quantfleet_runtime.targets.rngd.bundle import Unsuitable, bundle_names, take_bundle
from quantfleet_runtime.targets.rngd.checkpoint import CONFIG, Checkpoint, load_tokenizer
from quantfleet_runtime.targets.rngd.config import SHAPE_KEYS
from quantfleet_runtime.targets.rngd.model_files import ModelFiles
from quantfleet_runtime.targets.rngd.preflight import Plan, preflight
from quantfleet_runtime.targets.rngd.prepared import CALIBRATION, FACTS, GATE, REFERENCE_FOLDER, Facts
from quantfleet_runtime.targets.rngd.scoring import record_reference
from quantfleet_runtime.targets.rngd.sequences import Texts, read_texts, write_passages
from quantfleet_runtime.targets.run import Run

log = logging.getLogger(__name__)

_UNCOMPARED = (
    "the model is already in FP8 and gate.original is not set, so the gate saw what FP8 activations cost "
    "and that the model is not broken, but not what its weights lost"
)


@dataclass(frozen=True)
class Inspected:
    model: ModelFiles
    original: ModelFiles | None
    plan: Plan
    texts: Texts


def inspect(spec: RngdSpec, simulate: bool, access: Access) -> Inspected:
    """Refuses all that can be refused without the weights."""
    model = ModelFiles(spec.model, "model", access)
    plan = preflight(model.config, spec.rngd, simulate, access.scratch)
    log.info("It is a %s model, which RNGD runs in the %s format", plan.family, plan.format)
    original = _original(spec, plan, access)
    if "tokenizer.json" not in model.companions:
        message = (
            "model: it has no tokenizer.json; save the tokenizer beside the weights with save_pretrained"
        )
        raise Failure(Cause.INVALID_MODEL, message)
    tokenizer = load_tokenizer(model.folder)
    if not tokenizer.chat_template:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            "model: its tokenizer has no chat template, without which furiosa-llm does not start; "
            "put a chat_template.jinja beside it",
        )
    if (highest := max(tokenizer.get_vocab().values())) >= plan.config["vocab_size"]:
        raise Failure(
            Cause.INVALID_MODEL,
            f"model: its tokenizer has {highest + 1} tokens, but vocab_size is {plan.config['vocab_size']}; "
            "use the model's own tokenizer, or resize its embeddings",
        )
    texts = read_texts(spec, tokenizer, access, limit=plan.max_model_length, calibrates=plan.calibrates)
    return Inspected(model, original, plan, texts)


def _original(spec: RngdSpec, plan: Plan, access: Access) -> ModelFiles | None:
    if spec.gate.original is None:
        return None
    if not plan.already_quantized:
        message = "gate.original: the model is in float, so it is its own original; remove it"
        raise Failure(Cause.UNSUPPORTED_OPTIONS, message)
    original = ModelFiles(spec.gate.original, "gate.original", access)
    shape = [key for key in ("model_type", *SHAPE_KEYS) if key != "max_position_embeddings"]
    differing = [key for key in shape if original.config.get(key, plan.config[key]) != plan.config[key]]
    if differing or original.config.get("quantization_config"):
        problem = f"has another {differing[0]} than the model" if differing else "is quantized too"
        message = f"gate.original: it {problem}; name the float model that the model was made from"
        raise Failure(Cause.INVALID_MODEL, message)
    return original


def prepare_language_model(run: Run) -> str:
    spec, output = run.spec(RngdSpec), run.new_folder("output")
    found = inspect(spec, run.request.simulate, run.access)
    model, plan, texts, store = found.model, found.plan, found.texts, run.cache.store
    sources = dict(texts.pins)
    if spec.rngd.kernels:
        bundle = fetch(spec.rngd.kernels, "rngd.kernels", run.access, bundle_names)
        take_bundle(bundle.path, plan, run.access.scratch, output / KERNELS)
        sources["rngd.kernels"] = bundle.pin
    elif not run.request.simulate:
        try:
            sources[published.FIELD] = published.take_published(
                plan, spec.model, run.access, run.cache, output / KERNELS
            )
        except Unsuitable as why:
            log.info("No published kernels are taken: %s", why)
            plan = plan.warned(f"the kernels must be compiled, which takes hours the first time: {why}")

    checkpoint = output / CHECKPOINT_FOLDER
    for name, path in model.companions.items():
        (checkpoint / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, checkpoint / name)
    (checkpoint / CONFIG).write_text(json.dumps(plan.config, indent=2) + "\n")
    write_passages(output / CALIBRATION, texts.calibration)
    write_passages(output / GATE, texts.gate)
    unchecked = describe(output).files

    weights = run.folder / "weights"
    run.cache("weights", {"model": model.identity}, weights, lambda: _convert(model, plan, weights))
    for shard in weights.glob("*.safetensors"):
        shard.rename(checkpoint / shard.name)
    _reference(run, found, output)

    alone = plan.already_quantized and not found.original
    facts = Facts(
        plan=plan,
        compared_with="gate.original"
        if found.original
        else "its own weights with float activations"
        if alone
        else "the float model",
        given_bytes=int((weights / "given-bytes").read_text()),
        sources={
            **model.pins,
            **(found.original.pins if found.original else {}),
            **sources,
        },
        warnings=[*model.warnings, *([_UNCOMPARED] if alone else []), *plan.warnings, *texts.warnings],
    )
    for warning in facts.warnings:
        log.warning("%s", warning)
    (output / FACTS).write_text(facts.as_json(1))
    # The large files were just sent or verified. Nothing has checked the store's copy of the others.
    for name, blob in unchecked.items():
        store.upload(blob, output / name)
    return run.cache.save(cache_tag("prepare", run.request.spec), output)


def _convert(model: ModelFiles, plan: Plan, output: Path) -> None:
    from quantfleet_runtime.targets.rngd.convert import convert  # Its library is slow to import.

    convert(model.checkpoint, plan.format, output, already_quantized=plan.already_quantized)
    (output / "given-bytes").write_text(str(model.checkpoint.size_bytes))


def _reference(run: Run, found: Inspected, output: Path) -> None:
    """The float model runs with its own config.json, so the gate also covers the one that we wrote."""
    source, folder = found.original or found.model, output / REFERENCE_FOLDER

    def record() -> None:
        log.info("Running the model that the gate compares with")
        if source is found.model and found.plan.already_quantized:
            record_reference(Checkpoint(output / CHECKPOINT_FOLDER), "fp8 weights", found.texts.gate, folder)
        else:
            source.checkpoint.check(None)
            record_reference(source.checkpoint, "float", found.texts.gate, folder)

    run.cache("reference", {"model": source.identity, "text": file_digest(output / GATE)}, folder, record)
