"""What a detector's files say about its outputs, its classes and its pictures."""

import ast
from collections.abc import Sequence
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import Detection, DetectorLayout, ModelSource
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.models.graph import GraphHeader
from quantfleet_runtime.tasks.object_detection import ObjectDetectionTask
from quantfleet_runtime.tasks.settings import DetectionSettings, TaskSettings

_BESIDE_SCORES: dict[DetectorLayout, int] = {"YOLOv5": 5, "YOLOv8": 4}
"""How many values a box has besides its classes' scores."""
_END_TO_END_WIDTHS = (6, 7)
_LIST_WORDS = (("box",), ("score",), ("label", "class"))
# The defaults of Ultralytics and of transformers.
_SCORE, _DETR_SCORE, _OVERLAP = 0.25, 0.5, 0.7

_AS_TENSORS = "set model.task: Tensors to serve its outputs as they are"


def is_detector(header: GraphHeader, source: ModelSource) -> bool:
    if source.detection or header.metadata.get("task") == "detect" or _detr_outputs(header):
        return True
    # YOLOv5 records no task, and its segmentation models have a second output of the rank 4.
    ranks = [len(output.shape) for output in header.outputs]
    return _is_yolo_v5(header) and ranks[0] == 3 and 4 not in ranks


def _is_yolo_v5(header: GraphHeader) -> bool:
    return header.metadata.keys() >= {"stride", "names"} and "task" not in header.metadata


def _is_rt_detr(header: GraphHeader) -> bool:
    """Ultralytics writes it much as a YOLOv8, but stretches its pictures and suppresses no box."""
    return "GridSample" in header.operators or "detr" in header.metadata.get("description", "").lower()


def describe_detector(header: GraphHeader | None, source: ModelSource, saved: list[str]) -> TaskSettings:
    """`header` is None for a PyTorch model. `saved` are the classes that the files beside it name."""
    wanted = source.detection or Detection()
    labels = source.labels or (_named_in(header) if header else []) or saved
    layout: DetectorLayout = "DETR"
    outputs = list(ObjectDetectionTask.exported)
    if header:
        found = _outputs(header, source)
        layout = wanted.layout or _layout(header, found, len(labels))
        outputs, labels = [output.name for output in found], labels or _numbered(layout, found)
    if (layout == "DETR") != (len(outputs) == 2) or (len(outputs) == 3 and layout != "EndToEnd"):
        raise Failure(
            Cause.INVALID_SPEC,
            f"model.detection.layout: the outputs {', '.join(outputs)} cannot be {layout}; remove it",
        )
    if not labels:
        raise Failure(Cause.INVALID_SPEC, "model: it does not say how many classes it has; set model.labels")
    overlap = _OVERLAP if header and layout in _BESIDE_SCORES and not _is_rt_detr(header) else None
    detection = DetectionSettings(
        layout=layout,
        score_threshold=wanted.score_threshold or (_DETR_SCORE if layout == "DETR" else _SCORE),
        overlap_threshold=overlap if wanted.overlap_threshold is None else wanted.overlap_threshold,
        clip=wanted.clip,
    )
    return TaskSettings(task="ObjectDetection", labels=labels, outputs=outputs, detection=detection)


def is_from_ultralytics(header: GraphHeader) -> bool:
    """Its detectors take RGB from 0 to 1."""
    return bool(header.metadata.keys() & {"imgsz", "stride"})


def yolo_preprocessing(header: GraphHeader) -> dict[str, Any]:
    steps = {"letterbox": None if _is_rt_detr(header) else True}
    size = _literal(header, "imgsz")
    size = [size, size] if isinstance(size, int) else size
    if not (isinstance(size, list | tuple) and len(size) == 2 and all(isinstance(n, int) for n in size)):
        return steps
    return {**steps, "height": size[0], "width": size[1]}


def _literal(header: GraphHeader, key: str) -> Any:
    """Exporters write Python's own spelling of a value."""
    try:
        return ast.literal_eval(header.metadata.get(key, "None"))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return None


def _named_in(header: GraphHeader) -> list[str]:
    if "names" not in header.metadata:
        return []
    names = _literal(header, "names")
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or None in names:
        raise Failure(
            Cause.INVALID_MODEL,
            'model: "names" in its metadata is neither a list nor numbered from 0; set model.labels',
        )
    return list(map(str, names))


def _detr_outputs(header: GraphHeader) -> list[TensorSpec]:
    by_name = {output.name: output for output in header.outputs}
    names = ObjectDetectionTask.exported
    return [by_name[name] for name in names] if by_name.keys() >= set(names) else []


def _outputs(header: GraphHeader, source: ModelSource) -> list[TensorSpec]:
    names = ", ".join(output.name for output in header.outputs)
    if (task := header.metadata.get("task", "detect")) != "detect":
        raise Failure(
            Cause.UNSUPPORTED_MODEL, f"model: it was exported to {task}, not to detect; {_AS_TENSORS}"
        )
    if source.output:
        return [header.output_named(source.output)]
    if found := _detr_outputs(header):
        return found
    lists = [[o for o in header.outputs if any(w in o.name.lower() for w in words)] for words in _LIST_WORDS]
    if all(len(each) == 1 for each in lists):
        if lists[0][0].name.startswith("detection_boxes"):
            raise Failure(
                Cause.UNSUPPORTED_MODEL,
                f"model: TensorFlow's boxes, with y before x, are not read; {_AS_TENSORS}",
            )
        return [each[0] for each in lists]
    # Older exports of YOLOv5 add each scale's raw grid.
    tables = [output for output in header.outputs if len(output.shape) <= 3]
    if len(tables) == 1:
        return tables
    raise Failure(
        Cause.INVALID_SPEC,
        f"model: cannot tell which output holds the boxes and their scores (it has: {names}); export it "
        f"with its decoder and name that output in model.output, or {_AS_TENSORS}",
    )


def _layout(header: GraphHeader, outputs: Sequence[TensorSpec], classes: int) -> DetectorLayout:
    if len(outputs) > 1:
        return "DETR" if len(outputs) == 2 else "EndToEnd"
    shape, arguments = outputs[0].shape, _literal(header, "args")
    if _literal(header, "end2end") or (isinstance(arguments, dict) and arguments.get("nms")):
        return "EndToEnd"
    if "NonMaxSuppression" in header.operators:
        return "EndToEnd"
    if _is_yolo_v5(header):
        return "YOLOv5"
    sizes = shape[-2:]
    fitting = [name for name, more in _BESIDE_SCORES.items() if not classes or classes + more in sizes]
    if shape and shape[-1] == _END_TO_END_WIDTHS[len(shape) == 2]:
        if len(shape) == 2:
            return "EndToEnd"
        fitting.append("EndToEnd")
    elif max(sizes, default=-1) < 0 and header.metadata.get("task"):
        return "YOLOv8"
    elif not classes and len(shape) == 3 and 4 < shape[1] < (shape[2] if shape[2] > 0 else shape[1] + 1):
        return "YOLOv8"  # No other is written with its boxes along the last axis.
    elif fitting == ["YOLOv8"] and shape[-1] == classes + 4 and "task" not in header.metadata:
        fitting.insert(0, "YOLOv5")  # With one name too many, such as for the background.
    if len(fitting) == 1:
        return fitting[0]
    advice = f"set model.detection.layout to {' or '.join(fitting)}"
    if not fitting:
        advice = f"check model.labels and set model.detection.layout, or {_AS_TENSORS}"
    raise Failure(
        Cause.INVALID_SPEC,
        f"model: cannot tell how its output {outputs[0].name} {shape} holds boxes"
        f"{f' of {classes} classes' if classes else ''}; {advice}",
    )


def _numbered(layout: DetectorLayout, outputs: Sequence[TensorSpec]) -> list[str]:
    """There are far more boxes than classes, so the shorter axis holds a box's values."""
    if layout not in _BESIDE_SCORES:
        return []
    width = min((size for size in outputs[0].shape[-2:] if size > 0), default=0)
    return [str(index) for index in range(width - _BESIDE_SCORES[layout])]
