"""What the tasks that take a picture share."""

from collections.abc import Mapping

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.images import decode_image
from quantfleet_runtime.core.samples import Value
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks.base import Encoded, Task
from quantfleet_runtime.tasks.fast_pixels import fast_pixels
from quantfleet_runtime.tasks.pixels import Size, as_input, to_tensor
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
        return Encoded(self.tensors_of(inputs)[0])

    def tensors_of(self, inputs: Mapping[str, Value]) -> tuple[Tensors, Size]:
        """With the size of the picture that was sent, turned upright."""
        if not isinstance(data := inputs.get("image"), bytes):
            raise Failure(Cause.INVALID_DATA, 'the input "image" must hold the bytes of a JPEG or PNG file')
        image = self.image
        if image.fast and (found := fast_pixels(data, image)):
            return {image.input: as_input(found[0], image)}, found[1]
        picture = decode_image(data)
        return {image.input: to_tensor(picture, image)}, picture.size
