"""Warnings for the files of a model's source that could change its answers, and that a build does not use."""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from quantfleet_runtime.models import adapter

_WEIGHTS = re.compile(r"[^/]+\.(safetensors|bin|pt|pth|pkl|pickle|joblib)")
_OF_NO_EFFECT = re.compile(
    r"(model|pytorch_model|openvino\w*|consolidated|adapter_model)([-.].*)?\.(safetensors|bin|pth)"
    r"|(training_args|optimizer|scheduler|scaler|rng_state).*"
)
"""The same weights in another format, and a trainer's state."""


def unused_adapters(field: str, names: Collection[str], graph: str | None = None) -> Iterator[str]:
    if graph:
        around = {str(folder / adapter.CONFIG) for folder in PurePosixPath(graph).parents}
        if around.intersection(names):
            yield (
                f"{field}: the LoRA adapter ({adapter.CONFIG}) was not applied, because it cannot be merged "
                f"into {PurePosixPath(graph).name}; unless that was exported with the adapter merged, name "
                "a folder with the adapter and no ONNX file"
            )
    elif not adapter.has_adapter(names):
        if adapter.CONFIG in names:
            yield (
                f"{field}: no LoRA adapter was applied, because {adapter.CONFIG} has no {adapter.WEIGHTS} "
                "beside it; copy that too, unless the weights already include it"
            )
        # A trainer's checkpoints are earlier states of the model above them.
        for path in map(PurePosixPath, names):
            if path.name == adapter.CONFIG and len(path.parts) == 2 and "checkpoint-" not in path.parts[0]:
                yield (
                    f"{field}: the LoRA adapter in {path.parent}/ was not applied; to merge it, point "
                    f"{field}.uri at that folder"
                )


def unused_weights(names: Collection[str]) -> Iterator[str]:
    """Such as the classifier of a SetFit model, or a head that was saved beside its encoder."""
    if found := [name for name in names if _WEIGHTS.fullmatch(name) and not _OF_NO_EFFECT.fullmatch(name)]:
        yield (
            f"model: the weights in {', '.join(found[:4])} were not applied; if the answers need them, "
            "export the whole model to ONNX"
        )
