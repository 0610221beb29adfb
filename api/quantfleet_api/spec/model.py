"""The float model, and how it becomes ONNX."""

from typing import Literal

from quantfleet_api.schema import Section
from quantfleet_api.spec.data import Source

TaskName = Literal["TextClassification", "ImageClassification"]


class ModelSource(Source):
    task: TaskName | None = None
    """What the model does. Inferred from the model when unset."""


class Optimization(Section):
    enabled: bool = True
    """Whether to simplify the float graph before it is quantized."""
