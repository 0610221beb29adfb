"""A model's tokenizer, saved in the one form that a server can run without transformers."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.models.files import SENTENCEPIECE, ModelFiles
from quantfleet_runtime.models.loading import brief, through_transformers
from quantfleet_runtime.tasks.settings import TOKENIZER, TextInput, TextPart, TextSettings

_QUESTION_LENGTH = 384
"""What SQuAD models are trained and published with."""
_USUAL_LENGTH = 512
_NO_LIMIT = 10**6
"""transformers writes 1e30 for a tokenizer with no limit of its own."""

_PARTS: dict[TextPart, tuple[str, ...]] = {
    "mask": ("mask",),
    "typeIds": ("type", "segment"),
    "positions": ("position",),
    "ids": ("id", "token", "input"),
}
_SPACE_SENSITIVE = ("ByteLevel",)


@dataclass(frozen=True)
class _Loaded:
    tokenizer: Tokenizer
    pad_id: int | None
    input_names: Collection[str] = ()
    pad_type_id: int = 0
    limit: Any = None


def require_tokenizer(files: ModelFiles, task: str) -> None:
    names = (TOKENIZER, "vocab.txt", "vocab.json", "tokenizer_config.json", *SENTENCEPIECE)
    if not any(files.find(name) for name in names):
        raise Failure(
            Cause.INVALID_MODEL,
            f"model: {task} needs a tokenizer, and there is no {TOKENIZER} beside the model; point "
            "model.uri at a folder or an archive that holds both, or set model.task: Tensors",
        )


def save_tokenizer(
    files: ModelFiles, source: ModelSource, task: str, folder: Path, accepted: Collection[str] = ()
) -> TextSettings:
    """`accepted` names what a PyTorch model's `forward` takes; an ONNX file names its own inputs."""
    saved = files.read("tokenizer_config.json")
    require_tokenizer(files, task)
    path = files.find(TOKENIZER)
    loaded = _from_file(path, saved) if files.graph and path else None
    if loaded is None or _is_amended(loaded.tokenizer, files):
        loaded = _from_transformers(files, source)
    tokenizer = loaded.tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if task == "TokenClassification" and type(tokenizer.pre_tokenizer).__name__ in _SPACE_SENSITIVE:
        # Such a model is trained on separate words, each with a space before it.
        tokenizer.pre_tokenizer.add_prefix_space = True
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / TOKENIZER), pretty=False)

    if files.header:
        specs = files.header.inputs
    else:
        specs = [
            TensorSpec(name=n, dtype="int64", shape=[-1, -1]) for n in loaded.input_names if n in accepted
        ]
    inputs = _text_inputs(specs)
    fixed = max(spec.shape[1] for spec in specs)
    config = files.read("config.json")
    pad_id = next(
        (i for i in (config.get("pad_token_id"), loaded.pad_id) if isinstance(i, int) and i >= 0), 0
    )
    return TextSettings(
        inputs=inputs,
        max_length=_max_length(files, source, task, loaded.limit, fixed),
        fixed_length=fixed > 0,
        pad_id=pad_id,
        pad_type_id=loaded.pad_type_id,
        truncate_left=saved.get("truncation_side") == "left",
        stride=128 if source.stride is None else source.stride,
    )


def _from_file(path: Path, saved: dict[str, Any]) -> _Loaded:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise Failure(Cause.INVALID_MODEL, f"model: cannot read {TOKENIZER}: {brief(error)}") from error
    token = saved.get("pad_token")
    token = token.get("content") if isinstance(token, dict) else token
    ids = (tokenizer.token_to_id(name) for name in (token, "[PAD]", "<pad>") if isinstance(name, str))
    pad_id = next((found for found in ids if found is not None), None)
    return _Loaded(tokenizer, pad_id, limit=saved.get("model_max_length"))


def _is_amended(tokenizer: Tokenizer, files: ModelFiles) -> bool:
    """Whether the files beside tokenizer.json say otherwise than it. transformers then decides."""
    saved = files.read("tokenizer_config.json")
    parts = {
        "do_lower_case": (tokenizer.normalizer, "lowercase"),
        "strip_accents": (tokenizer.normalizer, "strip_accents"),
        "tokenize_chinese_chars": (tokenizer.normalizer, "handle_chinese_chars"),
        "add_prefix_space": (tokenizer.pre_tokenizer, "add_prefix_space"),
    }
    if any(key in saved and getattr(*part, saved[key]) != saved[key] for key, part in parts.items()):
        return True
    described = (saved.get("added_tokens_decoder") or {}).values()
    added = [*files.read("added_tokens.json"), *(token.get("content", "") for token in described)]
    return any(tokenizer.token_to_id(token) is None for token in added)


def _from_transformers(files: ModelFiles, source: ModelSource) -> _Loaded:
    described = files.find("tokenizer_config.json") or files.find("config.json")
    if described is None:
        raise Failure(
            Cause.INVALID_MODEL,
            f"model: a vocabulary alone does not say how to tokenize; save {TOKENIZER} beside the model",
        )
    with through_transformers("tokenizer", source) as options:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(described.parent, **options)
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: {type(loaded).__name__} runs only in Python, which the server does not do; convert it "
            f"to a {TOKENIZER}",
        )
    # With no vocabulary file, transformers quietly builds a tokenizer of special tokens alone.
    if backend.get_vocab_size() <= len(loaded.all_special_ids):
        raise Failure(Cause.INVALID_MODEL, f"model: its tokenizer has no vocabulary; add its {TOKENIZER}")
    return _Loaded(
        backend,
        loaded.pad_token_id,
        loaded.model_input_names,
        loaded.pad_token_type_id,
        loaded.model_max_length,
    )


def _text_inputs(specs: list[TensorSpec]) -> list[TextInput]:
    inputs = []
    for spec in specs:
        part = next((p for p, words in _PARTS.items() if any(w in spec.name.lower() for w in words)), None)
        if part or len(specs) == 1:
            inputs.append(TextInput(name=spec.name, holds=part or "ids", dtype=spec.dtype))
    parts = {found.holds for found in inputs}
    if len(parts) != len(specs) or "ids" not in parts or any(len(spec.shape) != 2 for spec in specs):
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: a tokenizer cannot fill its inputs ({', '.join(spec.name for spec in specs)}); it gives "
            "input_ids, attention_mask, token_type_ids and position_ids, each [batch, length]. Rename them, "
            "or set model.task: Tensors",
        )
    return inputs


def _max_length(files: ModelFiles, source: ModelSource, task: str, own_limit: Any, fixed: int) -> int:
    """What the model's files allow. Running it may show that it takes less."""
    if fixed > 0:
        if source.max_length not in (None, fixed):
            raise Failure(
                Cause.INVALID_SPEC, f"model.maxLength: the model takes exactly {fixed} tokens; remove it"
            )
        return fixed
    config = files.read("config.json")
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    limits = [int(n) for n in (positions, own_limit) if isinstance(n, int | float) and 0 < n < _NO_LIMIT]
    if source.max_length:
        if limits and source.max_length > limits[0]:
            raise Failure(Cause.INVALID_SPEC, f"model.maxLength: the model takes at most {limits[0]} tokens")
        return source.max_length
    limit = min(limits, default=_USUAL_LENGTH)
    if task == "Embedding" and (trained := files.sentence_config.get("max_seq_length")):
        return min([int(trained), *limits[:1]])
    return min(limit, _QUESTION_LENGTH) if task == "QuestionAnswering" else limit
