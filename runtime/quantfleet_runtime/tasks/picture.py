"""What the tasks that take a picture share."""

from collections.abc import Mapping

from PIL import Image

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.images import decode_image
from quantfleet_runtime.core.samples import Value
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.tasks.base import Encoded, Task
from quantfleet_runtime.tasks.pixels import to_tensor
from quantfleet_runtime.tasks.settings import ImageSettings


class PictureTask(Task):
    inputs = (TensorSpec(name="image", dtype="object", shape=[-1]),)

    @property
    def image(self) -> ImageSettings:
        if self.settings.image is None:
            raise ValueError("it does not say how pictures are prepared")
        return self.settings.image

    def load(self) -> None:
        _ = self.image

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        return Encoded({self.image.input: to_tensor(picture_of(inputs), self.image)})


def picture_of(inputs: Mapping[str, Value]) -> Image.Image:
    if not isinstance(data := inputs.get("image"), bytes):
        raise Failure(Cause.INVALID_DATA, 'the input "image" must hold the bytes of a JPEG or PNG file')
    return decode_image(data)
