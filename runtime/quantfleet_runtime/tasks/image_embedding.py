"""A vector for a picture."""

from collections.abc import Mapping

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.images import decode_image
from quantfleet_runtime.core.samples import DataNeeds, Value
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks.base import Answer, Encoded, Metric
from quantfleet_runtime.tasks.pixels import to_tensor
from quantfleet_runtime.tasks.settings import EmbeddingSettings, ImageSettings
from quantfleet_runtime.tasks.vectors import VectorTask, normalized, pooled


class ImageEmbeddingTask(VectorTask):
    auto_class = "AutoModel"
    exported = ("image_embeds",)
    model_fields = ("image", "pooling", "normalize", "output")
    inputs = (TensorSpec(name="image", dtype="object", shape=[-1]),)
    needs = DataNeeds(("image",))
    metrics: Mapping[str, Metric] = {}

    @property
    def image(self) -> ImageSettings:
        if self.settings.image is None:
            raise ValueError("it does not say how pictures are prepared")
        return self.settings.image

    def load(self) -> None:
        _ = self.image

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        data = inputs.get("image")
        if not isinstance(data, bytes):
            raise Failure(Cause.INVALID_DATA, 'the input "image" must hold the bytes of a JPEG or PNG file')
        return Encoded({self.image.input: to_tensor(decode_image(data), self.image)})

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        embedding = self.settings.embedding or EmbeddingSettings()
        row = outputs[self.settings.outputs[0]][0].astype(np.float32)
        # A convolutional network's vector may come as [channels, 1, 1].
        vector = pooled(row, embedding.pooling) if row.ndim == 2 else row.ravel()
        vector = (normalized(vector) if embedding.normalize else vector).astype(np.float32)
        return Answer({"embedding": vector}, vector[None])
