"""The task of an ONNX file whose manifest names none. Inferred only where the outputs leave no doubt."""

import re
from collections.abc import Sequence

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource, TaskName
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.models.detector import is_detector
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.graph import GraphHeader
from quantfleet_runtime.models.image_encoder import takes_pictures
from quantfleet_runtime.models.timm_config import is_timm

SPAN_OUTPUTS = ("start_logits", "end_logits")
EMBEDDING_OUTPUTS = ("last_hidden_state", "token_embeddings", "sentence_embedding")

_SCORES = re.compile(r"logit|prob|softmax|class|label|score|predictions?$", re.IGNORECASE)
_FEATURES = re.compile(r"embed|feat|hidden|pool|vector|latent|descriptor|(^|_)embs?($|_)", re.IGNORECASE)
_LANGUAGE_MODEL = re.compile(r"LM|ForPreTraining|ForConditionalGeneration")
_AS_IT_IS = "Tensors to serve its outputs as they are, with an .npz file of its inputs as the data"


def task_of_graph(
    files: ModelFiles, header: GraphHeader, source: ModelSource, head: TaskName | None, label_count: int
) -> TaskName:
    """`head` is the task that config.json gives, and `label_count` how many classes the files name."""
    outputs = [output for output in header.outputs if output.name == source.output] or header.outputs
    if is_detector(header, source):
        return "ObjectDetection"
    if _embeds_pictures(files, header, source, head, outputs):
        return "ImageEmbedding"
    if head and head != "ImageEmbedding":
        # An encoder's export keeps the config.json of the classifier that it was cut from.
        if head != "Embedding" and not source.labels and all(_holds_features(header, o) for o in outputs):
            raise _unclear(outputs, head, is_text=head != "ImageClassification")
        return head
    names, rank = {output.name for output in outputs}, len(outputs[0].shape)
    has_tokenizer = any(files.find(name) for name in ("tokenizer.json", "tokenizer_config.json", "vocab.txt"))
    task: TaskName
    if has_tokenizer and all(spec.dtype.startswith("int") for spec in header.inputs):
        if {output.name for output in header.outputs} >= set(SPAN_OUTPUTS):
            return "QuestionAnswering"
        has_scores = any(_holds_scores(header, output) for output in outputs)
        if source.has("pooling", "normalize") or (names & set(EMBEDDING_OUTPUTS) and not has_scores):
            return "Embedding"
        rank = len(next((o for o in outputs if _holds_scores(header, o)), outputs[0]).shape)
        task = "TokenClassification" if rank == 3 else "TextClassification"
    elif (
        (source.has("image", "labels") or files.processor_file)
        and [len(spec.shape) for spec in header.inputs] == [4]
        and rank in (0, 2)
    ):
        task = "ImageClassification"
    else:
        return "Tensors"
    if source.labels or any(_classifies(files, header, source, o, label_count) for o in outputs):
        return task
    raise _unclear(outputs, task, is_text=task != "ImageClassification")


def _embeds_pictures(
    files: ModelFiles,
    header: GraphHeader,
    source: ModelSource,
    head: TaskName | None,
    outputs: Sequence[TensorSpec],
) -> bool:
    if [len(spec.shape) for spec in header.inputs] != [4] or source.labels or files.find("labels.txt"):
        return False
    if any(_holds_scores(header, output) for output in outputs):
        return False
    if source.has("pooling", "normalize"):
        return True
    if head == "ImageEmbedding":
        return is_timm(files.read("config.json")) or any(_holds_features(header, o) for o in outputs)
    is_prepared = source.has("image") or takes_pictures(files)
    return is_prepared and any(output.name == "image_embeds" for output in outputs)


def _classifies(
    files: ModelFiles, header: GraphHeader, source: ModelSource, output: TensorSpec, label_count: int
) -> bool:
    width = output.shape[-1] if output.shape else -1
    if _holds_features(header, output):
        return False
    if files.find("labels.txt") or (label_count and width == label_count):
        return True
    if len(output.shape) == 3 and _predicts_tokens(files, width):
        return False
    # model.image applies to no other task.
    return _holds_scores(header, output) or source.has("image") or (label_count > 0 and width == -1)


def _holds_scores(header: GraphHeader, output: TensorSpec) -> bool:
    last = header.producers[output.name]
    if last in ("Softmax", "LogSoftmax") or (last == "Sigmoid" and output.shape[1:] in ([], [1])):
        return True
    return bool(_SCORES.search(output.name)) and ("logit" in output.name or not _FEATURES.search(output.name))


def _holds_features(header: GraphHeader, output: TensorSpec) -> bool:
    # An exporter that was given no name for an output uses that of its layer, such as /features/fc/Gemm.
    named = _FEATURES.search(output.name) and "/" not in output.name
    normalized = header.producers[output.name] in ("LpNormalization", "LayerNormalization")
    return bool(named or normalized) and not _holds_scores(header, output)


def _predicts_tokens(files: ModelFiles, width: int) -> bool:
    """A language model's logits have the shape of a tagger's."""
    config = files.read("config.json")
    vocabulary = files.read("tokenizer.json").get("model", {}).get("vocab") or ()
    size = config.get("vocab_size") or len(vocabulary)
    return bool(_LANGUAGE_MODEL.search(str(config.get("architectures")))) or 0 < size <= width


def _unclear(outputs: Sequence[TensorSpec], task: str, *, is_text: bool) -> Failure:
    shown = ", ".join(f"{output.name} {output.shape}" for output in outputs[:4])
    embedding = "Embedding" if is_text else "ImageEmbedding"
    return Failure(
        Cause.INVALID_SPEC,
        f"model.task: cannot tell what the model does from its output ({shown}); set model.task to {task} "
        f"if it gives scores for classes, {embedding} if it gives vectors, or {_AS_IT_IS}",
    )
