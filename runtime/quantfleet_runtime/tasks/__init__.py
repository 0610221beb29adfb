"""What a model does: its preprocessing, its answers and its metrics."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from quantfleet_api.failures import Cause, Failure

if TYPE_CHECKING:
    from quantfleet_runtime.tasks.base import Task
    from quantfleet_runtime.tasks.settings import TaskSettings

# Each module has a class of the task's name. Imported on demand, so that a server starts quickly.
_TASKS = {
    "TextClassification": "text_classification",
    "TokenClassification": "token_classification",
    "QuestionAnswering": "question_answering",
    "ImageClassification": "image_classification",
    "ObjectDetection": "object_detection",
    "Embedding": "embedding",
    "ImageEmbedding": "image_embedding",
    "Reranking": "reranking",
    "Tensors": "bare_tensors",
}


def task_class(name: str) -> "type[Task]":
    if name not in _TASKS:
        raise Failure(Cause.UNKNOWN_FORMAT, f"this release has no task {name}; upgrade QuantFleet")
    found: type[Task] = getattr(import_module(f"{__name__}.{_TASKS[name]}"), f"{name}Task")
    return found


def create_task(settings: "TaskSettings", folder: Path) -> "Task":
    """Reads nothing from `folder` until the first `encode`, so data can be checked before the export."""
    create: Callable[..., Task] = task_class(settings.task)
    if settings.estimator:
        create = getattr(import_module(f"{__name__}.estimator"), f"{settings.estimator}Task")
    return create(settings, folder)


def load_task(folder: Path) -> "Task":
    """The task in `folder`, which the caller may remove afterwards."""
    from quantfleet_runtime.tasks.settings import TaskSettings

    try:
        task = create_task(TaskSettings.load(folder), folder)
        task.load()
    except (OSError, ValueError) as error:
        raise Failure(
            Cause.ARTIFACT_REFUSED,
            f"the artifact's {folder.name} folder is damaged ({error}); build it again",
        ) from error
    return task


def is_fast(task: "Task") -> bool:
    return bool(task.settings.image and task.settings.image.fast)


def with_exact_pixels(task: "Task") -> "Task":
    return create_task(task.settings.with_fast_pictures(False), task.folder) if is_fast(task) else task
