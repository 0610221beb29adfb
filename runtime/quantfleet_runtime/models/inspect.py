"""What a model does, from its configuration alone: no weights, no torch, no transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource, TaskName
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.models.detector import describe_detector
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.graph import GraphHeader
from quantfleet_runtime.models.graph_task import EMBEDDING_OUTPUTS, task_of_graph
from quantfleet_runtime.models.image_encoder import IMAGE_OUTPUTS, TOKENS, is_image_encoder, takes_pictures
from quantfleet_runtime.models.timm_config import is_timm, timm_labels
from quantfleet_runtime.tasks import task_class
from quantfleet_runtime.tasks.settings import TaskSettings
from quantfleet_runtime.tasks.text import TextTask

TEXT_TASKS = tuple(name for name in get_args(TaskName) if issubclass(task_class(name), TextTask))
_CLASSIFIERS = ("TextClassification", "TokenClassification", "ImageClassification")

_HEADS: dict[str, TaskName] = {
    "ForSequenceClassification": "TextClassification",
    "ForTokenClassification": "TokenClassification",
    "ForQuestionAnswering": "QuestionAnswering",
    "ForImageClassification": "ImageClassification",
    "ForObjectDetection": "ObjectDetection",
}
_TASK_FIELDS = {field for name in get_args(TaskName) for field in task_class(name).model_fields}


@contextmanager
def _reading_config() -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError) as error:
        raise Failure(
            Cause.INVALID_MODEL, f"model: config.json holds a value of the wrong kind ({error})"
        ) from error


@_reading_config()
def task_of(files: ModelFiles, source: ModelSource) -> TaskName:
    return _task(files, files.read("config.json"), source)


@_reading_config()
def describe(files: ModelFiles, source: ModelSource) -> TaskSettings:
    """All of the task's settings but its preprocessing, which may take transformers to work out."""
    config = files.read("config.json")
    task = _task(files, config, source)
    for field in source.as_written():
        if field in _TASK_FIELDS and field not in task_class(task).model_fields:
            raise Failure(
                Cause.INVALID_SPEC,
                f"model.{field} does not apply to the task {task}; remove it, or set model.task",
            )
    if source.output and not files.header:
        raise Failure(Cause.INVALID_SPEC, "model.output applies only to an ONNX file; remove it")
    if task == "ObjectDetection":
        return describe_detector(files.header, source, _saved_labels(files, config))
    if source.labels and len(source.labels) == 1:
        raise Failure(Cause.INVALID_SPEC, "model.labels: only a detector can have one; list two or more")
    if files.header:
        return _describe_graph(files, files.header, task, source)
    outputs = [TOKENS] if task == "ImageEmbedding" and source.pooling else list(task_class(task).exported)
    settings = TaskSettings(task=task, outputs=outputs, allow_no_answer=source.allow_no_answer)
    return _with_labels(settings, files, source, _head_size(config)) if task in _CLASSIFIERS else settings


def _head_size(config: dict[str, Any]) -> int:
    size: int = len(config.get("id2label") or ()) or config.get("num_labels") or config.get("num_classes", 2)
    return size


def _is_cross_encoder(files: ModelFiles, config: dict[str, Any]) -> bool:
    """Only what sentence-transformers saved tells one from a regression on single texts."""
    marked = config.keys() & {"sbert_ce_default_activation_function", "sentence_transformers"}
    kind = files.read("config_sentence_transformers.json").get("model_type")
    return _head_size(config) == 1 and (bool(marked) or kind == "CrossEncoder")


def _task(files: ModelFiles, config: dict[str, Any], source: ModelSource) -> TaskName:
    architecture = str((config.get("architectures") or [config.get("model_type", "model")])[0])
    head = next((task for suffix, task in _HEADS.items() if suffix in architecture), None)
    if is_timm(config):
        head = "ImageEmbedding" if is_image_encoder(files, architecture) else "ImageClassification"
    elif head is None and is_image_encoder(files, architecture):
        head = "ImageEmbedding"
    elif head is None and files.find("modules.json"):
        head = "Embedding"
    elif head == "TextClassification" and not source.task and not source.labels:
        head = "Reranking" if _is_cross_encoder(files, config) else head
    elif head == "TextClassification" and source.task == "Reranking" and _head_size(config) <= 2:
        head = "Reranking"
    if files.header:
        return source.task or task_of_graph(files, files.header, source, head, len(_own_names(config)))
    if source.task == "Tensors":
        raise Failure(Cause.UNSUPPORTED_MODEL, "model.task: Tensors takes an ONNX file, and this is PyTorch")
    if source.task == "Embedding" and head in ("ImageClassification", "ImageEmbedding"):
        raise Failure(
            Cause.INVALID_SPEC,
            f"model.task: Embedding is for texts; set ImageEmbedding for the pictures of {architecture}",
        )
    without_head = "Embedding" if head in TEXT_TASKS else "ImageEmbedding"
    if head and source.task not in (None, head, without_head):
        raise Failure(
            Cause.INVALID_SPEC,
            f"model.task: {architecture} was trained for {head}, not {source.task}; remove model.task",
        )
    if task := source.task or head:
        return task
    encoder = "ImageEmbedding to use an image" if takes_pictures(files) else "Embedding to use a text"
    raise Failure(
        Cause.UNSUPPORTED_MODEL,
        f"model: {architecture} does none of the tasks {', '.join(get_args(TaskName)[:-1])}; set model.task: "
        f"{encoder} encoder as it is, or export it to ONNX and use the task Tensors",
    )


def _describe_graph(
    files: ModelFiles, header: GraphHeader, task: TaskName, source: ModelSource
) -> TaskSettings:
    for spec in header.inputs:
        if not spec.shape:
            raise Failure(
                Cause.UNSUPPORTED_MODEL,
                f'model: the input "{spec.name}" is a scalar or has no shape, and every input needs a '
                "batch axis; export the model with one",
            )
    if task in TEXT_TASKS and any(len(spec.shape) > 2 for spec in header.inputs):
        raise Failure(
            Cause.INVALID_SPEC,
            f"model.task: {task} takes text, and the model's inputs are not rows of tokens; set model.task: "
            "ImageEmbedding for pictures, or Tensors, with an .npz file of its inputs as the data",
        )
    outputs = _outputs(header, task, source)
    settings = TaskSettings(
        task=task, outputs=[output.name for output in outputs], allow_no_answer=source.allow_no_answer
    )
    if task == "Tensors":
        tensors = [spec.model_copy(update={"shape": [-1, *spec.shape[1:]]}) for spec in header.inputs]
        if (estimator := files.estimator) and not source.output:
            own = {"estimator": estimator.kind, "takes_missing": estimator.takes_missing}
            return settings.model_copy(update={"tensors": tensors, "labels": estimator.classes, **own})
        return settings.model_copy(update={"tensors": tensors, "labels": _possible_classes(outputs, source)})
    if task == "Reranking" and header.producers[outputs[0].name] in ("Softmax", "Sigmoid"):
        return settings.model_copy(update={"activation": "None"})
    if task not in _CLASSIFIERS:
        return settings
    shape = outputs[0].shape
    if task == "TokenClassification":
        count = shape[-1] if shape else -1
    else:  # Some classifiers end in [batch, classes, 1, 1], and some regressions in [batch].
        count = max(shape[1:], key=lambda size: (size != 1, size), default=1 if shape else -1)
    return _with_labels(settings, files, source, count, header.producers[outputs[0].name])


def _possible_classes(outputs: list[TensorSpec], source: ModelSource) -> list[str]:
    """A bare graph's only output may be a score for each class. Labels in the data decide whether it is."""
    count = outputs[0].shape[1] if len(outputs) == 1 and len(outputs[0].shape) == 2 else 0
    if not 1 < count <= 30_000:
        return []
    return source.labels if source.labels and len(source.labels) == count else list(map(str, range(count)))


def _outputs(header: GraphHeader, task: TaskName, source: ModelSource) -> list[TensorSpec]:
    by_name = {output.name: output for output in header.outputs}
    if source.output:
        return [header.output_named(source.output)]
    if task == "Tensors":
        return header.outputs
    if task == "QuestionAnswering":
        ends = [[o for o in header.outputs if word in o.name.lower()] for word in ("start", "end")]
        if all(len(found) == 1 for found in ends):
            return [found[0] for found in ends]
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: {task} needs outputs named start_logits and end_logits (it has: {', '.join(by_name)})",
        )
    # A pooled output has been through whatever the model does after pooling, so it comes first.
    usual: tuple[str, ...] = {
        "Embedding": EMBEDDING_OUTPUTS[:: 1 if source.pooling else -1],
        "ImageEmbedding": IMAGE_OUTPUTS[:: -1 if source.pooling else 1],
    }.get(task, ("logits",))
    floats = [output for output in header.outputs if output.dtype.startswith("float")]
    found = [by_name[name] for name in usual if name in by_name][:1] or floats
    if len(found) != 1:
        raise Failure(
            Cause.INVALID_SPEC,
            f"model: cannot tell which output holds the scores (it has: {', '.join(by_name)}); "
            "set model.output",
        )
    return found


def _with_labels(
    settings: TaskSettings, files: ModelFiles, source: ModelSource, count: int, last_operator: str = ""
) -> TaskSettings:
    """`count` is how many scores the model gives, or -1 if it does not say."""
    config = files.read("config.json")
    labels = source.labels or _saved_labels(files, config)
    several = config.get("problem_type") == "multi_label_classification" or last_operator == "Sigmoid"
    binary = count == 1 and (len(labels) == 2 or last_operator == "Sigmoid")
    if count == 1 and not binary and not source.labels:
        return settings
    regression = config.get("problem_type") == "regression"
    if regression and (count == 1 or settings.task == "TokenClassification"):
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            "model: a regression of each token, or of one output with labels, cannot be scored; export it to "
            "ONNX and use the task Tensors",
        )
    labels = labels if len(labels) > 1 else [str(index) for index in range(2 if binary else count)]
    if not labels:
        raise Failure(Cause.INVALID_SPEC, "model: it does not say how many classes it has; set model.labels")
    if count not in (-1, len(labels)) and not binary:
        raise Failure(
            Cause.INVALID_SPEC,
            f"model.labels: there are {len(labels)} names for the model's {count} scores; list one for each",
        )
    if regression:
        return settings.model_copy(update={"quantities": labels})
    activation = "Sigmoid" if binary or several else "Softmax"
    if last_operator in ("Softmax", "Sigmoid"):
        activation = "None"
    return settings.model_copy(update={"labels": labels, "activation": activation, "multi_label": several})


def _own_names(config: dict[str, Any]) -> list[str]:
    """The classes in config.json, unless they are the two that transformers gives any model."""
    names = list((config.get("id2label") or {}).values())
    return [] if names == ["LABEL_0", "LABEL_1"] else names


def _saved_labels(files: ModelFiles, config: dict[str, Any]) -> list[str]:
    names = config.get("id2label")
    numbered = names and all(str(name).startswith("LABEL_") for name in names.values())
    if names and not (numbered and files.find("labels.txt")):
        try:
            return [str(names[str(index)]) for index in range(len(names))]
        except (KeyError, TypeError) as error:
            raise Failure(
                Cause.INVALID_MODEL,
                "model: id2label in config.json must number the classes from 0; fix it, or set model.labels",
            ) from error
    if path := files.find("labels.txt"):
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        return [line.strip() for line in lines if line.strip()]
    if is_timm(config):
        return timm_labels(config)
    # transformers leaves its two default names out of the file.
    return ["LABEL_0", "LABEL_1"] if "model_type" in config and "num_labels" not in config else []
