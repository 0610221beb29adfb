"""A label or a number for a picture."""

from quantfleet_runtime.tasks.classification import Classifier
from quantfleet_runtime.tasks.picture import PictureTask


class ImageClassificationTask(PictureTask, Classifier):
    auto_class = "AutoModelForImageClassification"
    model_fields = ("labels", "image", "imagePreprocessing", "output")
    roles = ("image",)
