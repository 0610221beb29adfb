"""What sentence-transformers does after the encoder: pooling, dense layers and normalization."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource, Pooling
from quantfleet_runtime.models.files import ModelFiles, module_folder
from quantfleet_runtime.tasks.settings import DenseLayer, EmbeddingSettings

# In the order in which sentence-transformers concatenates them: its flag, and its newer name.
_MODES: dict[Pooling, tuple[str, str]] = {
    "CLS": ("cls_token", "cls"),
    "Max": ("max_tokens", "max"),
    "Mean": ("mean_tokens", "mean"),
    "MeanSqrtLength": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "WeightedMean": ("weightedmean_tokens", "weightedmean"),
    "LastToken": ("lasttoken", "lasttoken"),
}
_LOADING_OPTIONS = (
    *("model_args", "config_args", "tokenizer_args"),
    *("model_kwargs", "config_kwargs", "processor_kwargs", "processing_kwargs"),
)


def embedding_settings(files: ModelFiles, source: ModelSource, folder: Path) -> EmbeddingSettings:
    """Dense layers' weights are saved in `folder`."""
    general = files.read("config_sentence_transformers.json")
    prompts = (_saved_prompts(files) if _pools_prompts(files) else {}) | (source.prompts or {})
    prompt = (_saved_prompts(files) | prompts).get(general.get("default_prompt_name") or "", "")
    pooling: list[Pooling] = ["Mean"]
    dense: list[DenseLayer] = []
    normalize = False
    for module in files.read("modules.json", list):
        kind, path = str(module.get("type")).rpartition(".")[2], module_folder(module)
        if kind == "Pooling" and not source.pooling:
            pooling = _pooling(files.read(f"{path}/config.json"), path, bool(prompt or prompts))
        elif kind == "Dense" and not normalize:
            dense.append(_dense(files, path, folder, len(dense)))
        elif kind == "Normalize":
            normalize = True
        elif kind not in ("Transformer", "Pooling"):
            raise _unsupported(f"module {kind}")
    return EmbeddingSettings(
        pooling=[source.pooling] if source.pooling else pooling,
        dense=dense,
        normalize=normalize if source.normalize is None else source.normalize,
        prompt=prompt,
        prompts=prompts,
        dot_product=general.get("similarity_fn_name") in ("dot", "dot_product"),
        lower_case=bool(files.sentence_config.get("do_lower_case")),
    )


def _saved_prompts(files: ModelFiles) -> dict[str, str]:
    general = files.read("config_sentence_transformers.json")
    saved, default = general.get("prompts") or {}, general.get("default_prompt_name")
    # sentence-transformers saves an empty query and document prompt for any model. They matter only
    # where they switch a default off.
    return {name: text or "" for name, text in saved.items() if text or saved.get(default)}


def _pools_prompts(files: ModelFiles) -> bool:
    poolings = (m for m in files.read("modules.json", list) if str(m.get("type")).endswith("Pooling"))
    return all(files.read(f"{module_folder(m)}/config.json").get("include_prompt", True) for m in poolings)


def unapplied(files: ModelFiles, output: str) -> Iterator[str]:
    """Warnings for what sentence-transformers saved, and the embeddings in `output` go without."""
    general = files.read("config_sentence_transformers.json")
    prompts = [name for name, text in (general.get("prompts") or {}).items() if text]
    if prompts and not _pools_prompts(files):
        yield (
            f"model: its prompts ({', '.join(prompts)}) cannot be used, because its pooling leaves a prompt "
            "out; export the whole model to ONNX"
        )
    elif prompts and not general.get("default_prompt_name"):
        yield (
            f"model: none of its prompts ({', '.join(prompts)}) is applied unless a request names it; send "
            "promptName with each text, or set default_prompt_name in config_sentence_transformers.json"
        )
    if general.get("truncate_dim"):
        yield "model: truncate_dim in config_sentence_transformers.json is not applied; cut each vector"
    if options := [key for key in _LOADING_OPTIONS if files.sentence_config.get(key)]:
        yield (
            f"model: {', '.join(options)} in sentence_bert_config.json is not applied; put those settings "
            "in config.json and tokenizer_config.json"
        )
    shapes = {spec.name: spec.shape for spec in files.header.outputs} if files.header else {}
    if files.find("modules.json") and output != "sentence_embedding" and len(shapes.get(output, ())) == 2:
        yield (
            f"model: the pooling and dense layers of modules.json are not applied, because its output "
            f"{output} is pooled already; unless the graph includes them, export last_hidden_state"
        )


def _pooling(config: dict[str, Any], path: str, prompted: bool) -> list[Pooling]:
    if prompted and not config.get("include_prompt", True):
        raise _unsupported("pooling that leaves the prompt out")
    named = config.get("pooling_mode") or []
    by_name = {name: mode for mode, (_, name) in _MODES.items()}
    modes = [by_name[name] for name in ([named] if isinstance(named, str) else named) if name in by_name]
    modes = modes or [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    if not modes:
        raise Failure(
            Cause.INVALID_MODEL,
            f"model: {path}/config.json is missing or names no pooling; set model.pooling",
        )
    return modes


def _dense(files: ModelFiles, path: str, folder: Path, index: int) -> DenseLayer:
    from safetensors.numpy import load_file

    config, weights = files.read(f"{path}/config.json"), files.find(f"{path}/model.safetensors")
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if weights is None:
        raise _unsupported(f"dense layer without {path}/model.safetensors")
    if activation not in ("Tanh", "Identity") or config.get("use_residual"):
        raise _unsupported(f"dense layer with {activation} or a residual connection")
    names = {}
    for key, tensor in load_file(weights).items():
        part = key.rpartition(".")[2]
        names[part] = f"dense-{index}-{'bias' if part == 'bias' else 'weight'}.npy"
        np.save(folder / names[part], tensor.astype(np.float32))
    return DenseLayer(weight=names["weight"], bias=names.get("bias"), tanh=activation == "Tanh")


def _unsupported(what: str) -> Failure:
    return Failure(
        Cause.UNSUPPORTED_MODEL,
        f"model: a sentence-transformers {what} is not supported; export the whole model to ONNX with an "
        "output named sentence_embedding, and leave modules.json out",
    )
