"""A LoRA adapter's files: what they say of the tuned model, and where its base is. Needs no torch."""

import os
import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import Source, public_uri
from quantfleet_runtime.models.listing import Listing, read_json
from quantfleet_runtime.models.loading import brief

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
BASE = "base"
"""A base model's name among a build's sources, after that of its field: model.base."""
MERGE_IT = "merge it yourself (merge_and_unload) and save that"

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")
_TOKENIZER = re.compile(r"token|vocab|merges|chat_template|\.model$")
_NO_WEIGHTS = {
    "alora_invocation_tokens": "acts only after certain tokens",
    "arrow_config": "chooses between adapters for each token",
    "layer_replication": "adds layers",
    "megatron_config": "is for Megatron's layers",
}
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForConditionalGeneration",
}
_CLASS_SCORES = re.compile(
    r"(classifier|score|classification_head|qa_outputs)(\.out_proj|\.linear|\.\d+)?\.weight"
)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    """Holds its two files alone."""
    field: str
    config: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    """Of its tensors, by their names in the tuned model."""

    @property
    def replaced(self) -> dict[str, tuple[int, ...]]:
        """The base model's tensors that it holds whole, such as a classifier's."""
        return {n.replace(".base_layer.", "."): s for n, s in self.shapes.items() if ".lora_" not in n}

    def refusal(self, why: str, cause: Cause = Cause.UNSUPPORTED_MODEL) -> Failure:
        return Failure(cause, f"{self.field}: its LoRA adapter {why}")


def has_adapter(names: Collection[str]) -> bool:
    return WEIGHTS in names or (CONFIG in names and PICKLE in names)


def fetch_adapter(listing: Listing, *, allow_pickle: bool | None) -> Adapter:
    """`allow_pickle` is None where the manifest cannot allow one."""
    request = listing.request
    if CONFIG not in listing.names:
        message = f"the LoRA adapter in {WEIGHTS} has no {CONFIG}; copy it too, or remove the adapter"
        raise request.failure(Cause.INVALID_MODEL, message)
    folder = request.new_folder()
    (folder / CONFIG).symlink_to(listing.get([CONFIG])[CONFIG].resolve())
    config = read_json(folder / CONFIG, request.field)
    if config.get("peft_type") != "LORA":
        raise request.failure(
            Cause.UNSUPPORTED_MODEL,
            f"its adapter has the peft_type {config.get('peft_type')}, and only a LoRA adapter is merged; "
            f"if peft can merge this kind, {MERGE_IT}",
        )
    if why := next((f"{why} ({key})" for key, why in _NO_WEIGHTS.items() if config.get(key)), None):
        message = f"its LoRA adapter {why}, so it cannot be merged into weights; use a plain LoRA adapter"
        raise request.failure(Cause.UNSUPPORTED_MODEL, message)
    if WEIGHTS in listing.names:
        (folder / WEIGHTS).symlink_to(listing.get([WEIGHTS])[WEIGHTS].resolve())
    elif allow_pickle:
        _unpickle(listing, folder / WEIGHTS)
    else:
        consent = "" if allow_pickle is None else ", or set model.allowPickle: true if you trust it"
        raise request.failure(
            Cause.UNSUPPORTED_MODEL,
            f"its LoRA adapter is a pickle ({PICKLE}), which can run code when it is read; save it as "
            f"safetensors{consent}",
        )
    try:
        with safe_open(folder / WEIGHTS, "numpy") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        message = f"{WEIGHTS} is not a whole safetensors file ({error}); copy it again, or run git lfs pull"
        raise request.failure(Cause.INVALID_MODEL, message) from error
    if not shapes:
        raise request.failure(Cause.INVALID_MODEL, f"{WEIGHTS} holds no tensors; save the adapter again")
    shapes = {name.removeprefix("base_model.model."): shape for name, shape in shapes.items()}
    return Adapter(folder, request.field, config, shapes)


def _unpickle(listing: Listing, output: Path) -> None:
    import torch
    from safetensors.torch import save_file

    path = listing.get([PICKLE])[PICKLE]
    try:
        tensors = torch.load(path, "cpu", weights_only=True)
        tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle raises every kind.
        message = f"cannot read {PICKLE} ({brief(error)}); save the adapter as safetensors"
        raise listing.request.failure(Cause.INVALID_MODEL, message) from error
    save_file(tensors, output)


def open_base(listing: Listing, adapter: Adapter) -> Listing:
    """The model that an adapter without one was trained on."""
    request, named = listing.request, adapter.config.get("base_model_name_or_path")
    fix = (
        f"copy the base model's files beside the adapter, or set base_model_name_or_path in {CONFIG} to its "
        "name on the Hub, or to its path from the adapter's folder, such as ../base"
    )
    if not named or not isinstance(named, str):
        raise adapter.refusal(f"names no base model; {fix}", Cause.INVALID_MODEL)
    uri = _base_uri(listing, named, adapter.config.get("revision"))
    if uri is None:
        why = f"names the base model {public_uri(named)}, which is not within reach of {request.uri}; {fix}"
        raise adapter.refusal(why, Cause.SOURCE_NOT_FOUND)
    # A web server's Secret has a `token`, which the Hub's client would send to the Hub.
    secret = None if listing.scheme.startswith("http") else request.source.secret_ref
    source: Source = request.source.model_copy(update={"uri": uri, "sha256": None, "secret_ref": secret})
    try:
        base = Listing(source, f"{request.field}.{BASE}", request.access)
    except Failure as failure:
        said = failure.message.partition(": ")[2]
        why = f"needs the base model {public_uri(named)}, but {said}. Or {fix}"
        raise adapter.refusal(why, failure.cause) from failure
    if "config.json" not in base.names or has_adapter(base.names):
        what = "has an adapter of its own" if has_adapter(base.names) else "has no config.json"
        raise adapter.refusal(f"names the base model {base.request.uri}, which {what}; {fix}")
    return base


def _base_uri(listing: Listing, named: str, revision: object) -> str | None:
    """An adapter's author chose `named`, so it leads only to the Hub, or to where the adapter itself is."""
    request, root = listing.request, listing.request.access.local_root
    if listing.scheme == "file" and root and "://" not in named:
        here = root / os.path.expanduser(listing.folder_uri.removeprefix("file://"))  # noqa: PTH111
        for start in (here, root, here.parent):
            if (start / named / "config.json").is_file():
                return os.path.normpath(start / named)
    if named.startswith("../") and listing.scheme in ("pvc", "s3", "gs", "az"):
        top, _, path = request.address.partition("/")
        path = posixpath.normpath(posixpath.join(path, named))
        return None if path.startswith("..") else f"{listing.scheme}://{top}/{path}".removesuffix("/.")
    if re.fullmatch(r"\w[-.\w]*(/\w[-.\w]*)?", named):
        return f"hf://{named}@{revision}" if revision else f"hf://{named}"
    return None


def inherited(base: Collection[str], own: Collection[str]) -> list[str]:
    """The base model's files that the adapter's folder does not replace. A tokenizer is replaced whole."""
    has_tokenizer = any(name in own for name in _VOCABULARIES)
    return [name for name in base if name not in own and not (has_tokenizer and _TOKENIZER.search(name))]


def tuned_config(config: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    """config.json with the head that the adapter was trained with, which the base model may not have."""
    tuned = dict(config)
    before = str((config.get("architectures") or [config.get("model_type", "")])[0])
    head = _HEADS.get(str(adapter.config.get("task_type")))
    if head == _HEADS["SEQ_CLS"] and "num_channels" in config:  # peft has no type for pictures.
        head = "ForImageClassification"
    if head and head not in before:
        tuned["architectures"] = [re.sub(r"(For[A-Z].*|Model)$", "", before) + head]
    elif not head and (trained := (adapter.config.get("auto_mapping") or {}).get("base_model_class")):
        tuned["architectures"] = [trained]
    counts = [shape[0] for name, shape in sorted(adapter.replaced.items()) if _CLASS_SCORES.fullmatch(name)]
    if counts and counts[-1] != (len(config.get("id2label") or ()) or config.get("num_labels", 2)):
        for key in ("label2id", "num_labels", "problem_type"):
            tuned.pop(key, None)
        tuned["id2label"] = {str(index): f"LABEL_{index}" for index in range(counts[-1])}
    return tuned
