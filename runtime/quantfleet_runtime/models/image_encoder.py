"""Which models give a vector for a picture, and which of their outputs it is."""

from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.timm_config import is_timm
from quantfleet_runtime.tasks.settings import EmbeddingSettings

TOKENS = "last_hidden_state"
IMAGE_OUTPUTS = ("image_embeds", "pooler_output", TOKENS)
"""The most finished first."""

_TWO_TOWERS = ("CLIPModel", "SiglipModel", "ChineseCLIPModel", "MetaClip2Model")
_WITH_CLASS_TOKEN = ("vit", "deit", "dinov2", "dinov2_with_registers", "dinov3_vit")


def takes_pictures(files: ModelFiles) -> bool:
    """Models of sound have a preprocessor_config.json too."""
    saved = files.read("preprocessor_config.json") | files.read("processor_config.json")
    return is_timm(files.read("config.json")) or any(key.startswith("image_") for key in saved)


def is_image_encoder(files: ModelFiles, architecture: str) -> bool:
    config = files.read("config.json")
    if is_timm(config):
        return bool(config.get("num_classes") == 0)
    if architecture in _TWO_TOWERS or architecture.endswith("VisionModelWithProjection"):
        return True
    has_more = config.get("is_encoder_decoder") or config.keys() & {"vision_config", "text_config", "decoder"}
    return architecture.endswith("Model") and not has_more and takes_pictures(files)


def has_class_token(model_type: Any) -> bool:
    """Whether the first token stands for the picture. In other models it is a corner of it."""
    return model_type in _WITH_CLASS_TOKEN


def image_embedding_settings(source: ModelSource) -> EmbeddingSettings:
    return EmbeddingSettings(pooling=[source.pooling or "CLS"], normalize=bool(source.normalize))


def check_vector(shape: tuple[int, ...], files: ModelFiles, source: ModelSource) -> bool:
    """Whether an output of this shape, for one picture, gives a vector."""
    if len(shape) != 3:
        return not source.pooling and len(shape) > 1 and all(size == 1 for size in shape[2:])
    if not source.pooling and not has_class_token(files.read("config.json").get("model_type")):
        raise needs_pooling()
    return True


def needs_pooling() -> Failure:
    return Failure(
        Cause.INVALID_SPEC,
        "model.pooling: the model gives a vector for each token, and none for the whole picture; set it to "
        "CLS if the first is a class token, or to Mean",
    )
