"""The PyTorch model: loading it, running it and exporting it."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.image_encoder import IMAGE_OUTPUTS, TOKENS, has_class_token, needs_pooling
from quantfleet_runtime.models.loading import brief, through_transformers
from quantfleet_runtime.models.timm_config import is_timm, timm_missing
from quantfleet_runtime.tasks import task_class
from quantfleet_runtime.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

LAST_TRACED_OPSET = 20
FIRST_DYNAMO_OPSET = 18


class Original:
    def __init__(self, files: ModelFiles, source: ModelSource, settings: TaskSettings) -> None:
        log.info("Loading the PyTorch model")
        torch.set_num_threads(cpu_limit())
        config = files.read("config.json")
        self._timm = is_timm(config)
        self._model = _load_timm(files, config) if self._timm else _load(files, source, settings.task)
        if files.adapter:
            from quantfleet_runtime.models.merging import merged

            log.info("Merging its LoRA adapter")
            self._model = merged(self._model, files.adapter)
        self._model.eval().requires_grad_(False)
        self._outputs, self._embeds_pictures = settings.outputs, settings.task == "ImageEmbedding"
        self.accepted_inputs = list(inspect.signature(self._model.forward).parameters)

    def pad_with(self, pad_id: int) -> None:
        """A decoder that classifies finds each row's last token by the padding, and may not know it."""
        if getattr(self._model.config, "pad_token_id", 0) is None:
            self._model.config.pad_token_id = pad_id

    def _forward(self, inputs: dict[str, Any]) -> tuple[Any, ...]:
        if self._embeds_pictures:
            return (self._picture_vectors(*inputs.values()),)
        if self._timm:
            return (self._model(*inputs.values()),)
        result = self._model(**inputs, return_dict=True)
        return tuple(result[name] for name in self._outputs)

    def _picture_vectors(self, pixels: Any) -> Any:
        model, by_token = self._model, self._outputs == [TOKENS]
        if self._timm:
            features = model.forward_features(pixels)
            return features if by_token else model.forward_head(features, pre_logits=True)
        # Of a model with two towers, this gives the projected vector as its pooler_output.
        result = getattr(model, "get_image_features", model)(pixel_values=pixels, return_dict=True)
        if by_token:
            return result[TOKENS]
        name = next(name for name in IMAGE_OUTPUTS if name in result)
        if name != TOKENS:
            return result[name].flatten(1)
        if not has_class_token(model.config.model_type):
            raise needs_pooling()
        return result[TOKENS][:, 0]

    def run(self, inputs: Tensors) -> Tensors:
        with torch.no_grad():
            outputs = self._forward({name: torch.from_numpy(tensor) for name, tensor in inputs.items()})
        return {name: tensor.numpy() for name, tensor in zip(self._outputs, outputs, strict=True)}

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """On one thread, and with the attention that a user of PyTorch would get."""
        with contextlib.suppress(AttributeError, ValueError):
            self._model.set_attn_implementation("sdpa")
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(cpu_limit())

    def export(self, example: Tensors, path: Path, opset: int, *, dynamo: bool, axes: dict[int, str]) -> None:
        """`axes` names those of each input that stay free. Weights may land in files beside `path`."""
        names = list(example)
        arguments = tuple(torch.from_numpy(example[name]) for name in names)
        options: dict[str, Any] = {"dynamo": dynamo}
        if dynamo:
            options |= {"dynamic_shapes": (tuple(axes for _ in names),), "optimize": False, "verbose": False}
        else:
            ranks = {name: tensor.ndim for name, tensor in self.run(example).items()}
            per_token = {name: 1 in axes and (ranks[name] == 3 or name != "logits") for name in ranks}
            options["dynamic_axes"] = dict.fromkeys(names, axes) | {
                name: axes if per_token[name] else {0: "batch"} for name in ranks
            }
        with _quietly(), torch.no_grad():
            torch.onnx.export(
                self._positional(names),
                arguments,
                str(path),
                input_names=names,
                output_names=self._outputs,
                opset_version=opset,
                **options,
            )

    def _positional(self, names: Sequence[str]) -> Any:
        forward = self._forward

        class Positional(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                return forward(dict(zip(names, tensors, strict=True)))

        module = Positional()
        module.model = self._model
        return module.eval()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn about every Python branch. The parity check is what tells whether one mattered."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


def _load(files: ModelFiles, source: ModelSource, task: str) -> Any:
    safe = any(files.find(name) for name in ("model.safetensors", "model.safetensors.index.json"))
    index = files.read("model.safetensors.index.json" if safe else "pytorch_model.bin.index.json")
    for shard in set(index.get("weight_map", {}).values()):
        if Path(shard).name != shard or (safe and not shard.endswith(".safetensors")):
            raise Failure(
                Cause.INVALID_MODEL, f"model: its index names {shard}, which is not a shard beside it"
            )
    with through_transformers("architecture or weights", source) as options:
        import transformers

        config = transformers.AutoConfig.from_pretrained(files.folder, **options)
        if getattr(config, "quantization_config", None):
            raise Failure(Cause.UNSUPPORTED_MODEL, "model: it is quantized already; name its float original")
        config.use_cache = False
        loader = getattr(transformers, task_class(task).auto_class)
        if task == "Embedding" and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
            loader = transformers.AutoModelForTextEncoding  # Only the encoder, for models like T5.
        architecture = str((config.architectures or [""])[0])
        if task == "ImageEmbedding" and architecture.endswith("VisionModelWithProjection"):
            loader = getattr(transformers, architecture)  # AutoModel would leave the projection out.
        model, info = loader.from_pretrained(
            files.folder,
            config=config,
            dtype=torch.float32,
            # Spelled out in MatMul and Softmax, attention exports to every opset and can be fused.
            attn_implementation="eager",
            use_safetensors=safe or not source.allow_pickle,
            output_loading_info=True,
            # An adapter may bring a head for another number of classes.
            ignore_mismatched_sizes=files.adapter is not None,
            **options,
        )
    absent = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    absent -= set(files.adapter.replaced if files.adapter else ())
    if task == "ImageEmbedding" and any(key.startswith("pooler.") for key in absent):
        model.pooler = None  # A classifier's checkpoint has none, and this one is random.
        absent = {key for key in absent if not key.startswith("pooler.")}
    missing = sorted(key for key in absent if task != "Embedding" or "pooler" not in key)
    if missing:
        raise Failure(
            Cause.INVALID_MODEL,
            f"model: it has no weights for {', '.join(missing[:4])}, which would be random; name a model "
            f"that was trained for {task}",
        )
    return model


def _load_timm(files: ModelFiles, config: dict[str, Any]) -> Any:
    try:
        import timm
    except (ImportError, RuntimeError, OSError) as error:  # The last two: a torchvision for another torch.
        raise timm_missing(brief(error)) from error
    name = str(config["architecture"])
    # Checked first, because timm also takes names that make it download or read other files.
    if not name.isidentifier() or not timm.is_model(name):
        raise Failure(Cause.UNSUPPORTED_MODEL, f"model: timm {timm.__version__} has no architecture {name}")
    arguments = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    arguments |= config.get("model_args") or {}
    if unsafe := sorted(
        key for key in arguments if key.startswith(("pretrained", "checkpoint", "cache_dir"))
    ):
        raise Failure(
            Cause.INVALID_MODEL, f"model: model_args in config.json may not set {', '.join(unsafe)}"
        )
    try:
        timm.layers.set_fused_attn(False)
        model = timm.create_model(name, pretrained_cfg=config["pretrained_cfg"], exportable=True, **arguments)
        if weights := files.find("model.safetensors"):
            from safetensors.torch import load_file

            model.load_state_dict(load_file(weights))
        else:
            model.load_state_dict(torch.load(files.folder / "pytorch_model.bin", "cpu", weights_only=True))
    except Exception as error:  # timm, torch and safetensors each raise their own.
        raise Failure(Cause.INVALID_MODEL, f"model: timm cannot load it: {brief(error)}") from error
    return model
