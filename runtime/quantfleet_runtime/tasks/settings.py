"""task.json: all that a task needs to know about its model. Part of the artifact format."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_api.spec.model import DetectorLayout, Pooling
from quantfleet_runtime.core.tensors import TensorSpec

SETTINGS = "task.json"
TOKENIZER = "tokenizer.json"

TextPart = Literal["ids", "mask", "typeIds", "positions"]


class TextInput(Record):
    name: str
    holds: TextPart
    dtype: str = "int64"


class TextSettings(Record):
    inputs: list[TextInput]
    max_length: int
    fixed_length: bool = False
    """Whether the graph takes no length but `max_length`."""
    pad_id: int = 0
    pad_type_id: int = 0
    paddable: bool = True
    """False where padding changes the answers, so that only texts of one length may share a batch."""
    truncate_left: bool = False
    stride: int = 128
    """How many tokens two windows of a long text share."""


class ImageSettings(Record):
    input: str
    dtype: str = "float32"
    height: int
    width: int
    resize: int | tuple[int, int]
    """Before the centre is cropped: the shorter edge, or the height and width."""
    letterbox: bool | None = None
    """In place of `resize`: the whole picture is scaled to fit, and centred on a grey ground."""
    longest_edge: int | None = None
    """Where the input's size follows the picture's: the most that `resize` may make of the longer edge.
    `height` and `width` are then only typical."""
    resample: int = 2
    """Pillow's number for the filter."""
    crop_rounding: Literal["Down", "Nearest"] = "Down"
    """transformers rounds the crop's offset down, and torchvision to the nearest pixel."""
    colors: Literal["RGB", "BGR", "Greyscale"] = "RGB"
    layout: Literal["NCHW", "NHWC"] = "NCHW"
    scale: list[float]
    offset: list[float]
    """By channel: the model gets pixel * scale + offset, for pixels from 0 to 255."""
    fast: bool | None = None
    """Whether JPEGs go through `fast_pixels`. Artifacts were gated on its pixels, so they must not change."""


class DetectionSettings(Record):
    layout: DetectorLayout
    score_threshold: float
    overlap_threshold: float | None = None
    """Unset for a model that needs no suppression."""
    clip: bool = False


class DenseLayer(Record):
    weight: str
    """A .npy file in the task's folder."""
    bias: str | None = None
    tanh: bool = False


class EmbeddingSettings(Record):
    pooling: list[Pooling] = Field(default=["Mean"])
    """Several are concatenated. Not used where the graph pools by itself."""
    dense: list[DenseLayer] = Field(default_factory=list)
    normalize: bool = False
    prompt: str = ""
    """Before each text whose request names no other."""
    prompts: dict[str, str] = Field(default_factory=dict)
    """By name, such as query and document."""
    dot_product: bool = False
    """Whether the model ranks by it, rather than by the cosine."""
    lower_case: bool = False


class TaskSettings(Record):
    task: str
    labels: list[str] = Field(default_factory=list)
    """By index. Empty for a regression."""
    activation: Literal["Softmax", "Sigmoid", "None"] = "Softmax"
    """What turns the graph's output into probabilities."""
    multi_label: bool = False
    """Whether each label has a probability of its own, rather than a share of one."""
    quantities: list[str] = Field(default_factory=list)
    """For a regression with several outputs: their names."""
    outputs: list[str] = Field(default_factory=list)
    """The graph's outputs that answers come from."""
    tensors: list[TensorSpec] = Field(default_factory=list)
    """The graph's inputs, for a model of bare tensors."""
    batch_axes: dict[str, int] | None = None
    """By input or output: where the user's graph had the batch, and so where a caller's tensors have it.
    The artifact's graph always has it first."""
    estimator: Literal["Classifier", "Regressor"] | None = None
    """For scikit-learn's graphs and the like. A classifier's outputs are its label, then its scores."""
    takes_missing: bool = False
    """Whether an estimator has its own way with a missing value, which it is given as NaN."""
    allow_no_answer: bool = False
    fixed_batch_size: int | None = None
    text: TextSettings | None = None
    image: ImageSettings | None = None
    embedding: EmbeddingSettings | None = None
    detection: DetectionSettings | None = None

    def with_fast_pictures(self, fast: bool) -> "TaskSettings":
        image = self.image and self.image.model_copy(update={"fast": fast or None})
        return self.model_copy(update={"image": image})

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SETTINGS).unlink(missing_ok=True)  # A kept search may hold a hard link to it.
        (folder / SETTINGS).write_text(self.as_json(indent=1))

    @classmethod
    def load(cls, folder: Path) -> "TaskSettings":
        return cls.model_validate_json((folder / SETTINGS).read_bytes())
