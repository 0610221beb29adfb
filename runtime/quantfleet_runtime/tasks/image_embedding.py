"""A vector for a picture."""

from collections.abc import Mapping

import numpy as np

from quantfleet_runtime.core.samples import DataNeeds
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks.base import Answer, Encoded, Metric
from quantfleet_runtime.tasks.picture import PictureTask
from quantfleet_runtime.tasks.settings import EmbeddingSettings
from quantfleet_runtime.tasks.vectors import VectorTask, normalized, pooled


class ImageEmbeddingTask(PictureTask, VectorTask):
    auto_class = "AutoModel"
    exported = ("image_embeds",)
    model_fields = ("image", "imagePreprocessing", "pooling", "normalize", "output")
    needs = DataNeeds(("image",))
    metrics: Mapping[str, Metric] = {}

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        embedding = self.settings.embedding or EmbeddingSettings()
        row = outputs[self.settings.outputs[0]][0].astype(np.float32)
        # A convolutional network's vector may come as [channels, 1, 1].
        vector = pooled(row, embedding.pooling) if row.ndim == 2 else row.ravel()
        vector = (normalized(vector) if embedding.normalize else vector).astype(np.float32)
        return Answer({"embedding": vector}, vector[None])
