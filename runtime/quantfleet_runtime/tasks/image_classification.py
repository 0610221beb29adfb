"""A label or a number for a picture."""

from collections.abc import Mapping

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.images import decode_image
from quantfleet_runtime.core.samples import Value
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.tasks.base import Encoded
from quantfleet_runtime.tasks.classification import Classifier
from quantfleet_runtime.tasks.pixels import to_tensor
from quantfleet_runtime.tasks.settings import ImageSettings


class ImageClassificationTask(Classifier):
    auto_class = "AutoModelForImageClassification"
    model_fields = ("labels", "image", "output")
    inputs = (TensorSpec(name="image", dtype="object", shape=[-1]),)
    roles = ("image",)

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
