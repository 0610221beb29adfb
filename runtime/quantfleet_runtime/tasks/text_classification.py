"""A label or a number for a text, or for a pair of texts."""

from collections.abc import Mapping
from typing import ClassVar

from quantfleet_runtime.core.samples import Value
from quantfleet_runtime.tasks.base import Encoded
from quantfleet_runtime.tasks.classification import Classifier
from quantfleet_runtime.tasks.text import TextTask, text_input, text_of


class TextClassificationTask(TextTask, Classifier):
    auto_class = "AutoModelForSequenceClassification"
    model_fields: ClassVar[tuple[str, ...]] = ("labels", "maxLength", "output")
    inputs = (text_input("text"), text_input("textPair"))
    roles, optional_roles = ("text",), ("textPair",)

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        text = text_of(inputs, "text")
        # As in transformers, an empty second text is none.
        pair = text_of(inputs, "textPair") if "textPair" in inputs else ""
        tensors, _ = self.encoder.rows([(text, pair) if pair else (text,)])
        return Encoded(tensors)
