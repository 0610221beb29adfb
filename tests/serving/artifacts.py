"""Artifacts around small ONNX graphs whose answers can be worked out by hand."""

import io

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from quantfleet_api.jobs import ArtifactSummary, GateFigures
from quantfleet_runtime.core.artifact import INFO, MODEL, TASK_FOLDER, ArtifactInfo, Execution
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.serving.codec import DTYPES
from quantfleet_runtime.tasks import load_task, self_check
from quantfleet_runtime.tasks.evaluation import run_rows
from quantfleet_runtime.tasks.settings import TOKENIZER, ImageSettings, TaskSettings, TextInput, TextSettings

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "good", "bad", "film"]
_LOGITS = np.array([[9, -9], [0, 0], [0, 0], [-2, 2], [2, -2], [0, 0]], np.float32)
"""By token. Padding's are large, so that a wrong mask changes the answer."""


def write(
    folder, nodes, inputs, outputs, weights, settings, samples, *, passed=True, target="CPU", **execution
):
    folder.mkdir(parents=True, exist_ok=True)
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info(*described) for described in inputs],
        [helper.make_tensor_value_info(*described) for described in outputs],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), folder / MODEL
    )
    settings.save(folder / TASK_FOLDER)
    if settings.text:
        tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, "[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.post_processor = processors.TemplateProcessing(
            single="[CLS] $A", pair="[CLS] $A [CLS] $B", special_tokens=[("[CLS]", 2)]
        )
        tokenizer.save(str(folder / TASK_FOLDER / TOKENIZER))
    gate = GateFigures(
        passed=passed, metric="accuracy", float_score=99, quantized=99, samples=200, scored_on="Artifact"
    )
    summary = ArtifactSummary(task=settings.task, recipe="float", gate=gate, processing_elements=2)
    info = ArtifactInfo(target=target, summary=summary, execution=Execution(**execution))
    (folder / INFO).write_text(info.as_json())
    engine = OnnxEngine(folder / MODEL, threads=1)

    def run(tensors):
        outputs = run_rows(engine, tensors, info.execution)
        return {name: t.astype(str) if t.dtype == object else t for name, t in outputs.items()}

    self_check.record(folder, load_task(folder / TASK_FOLDER), run, [Sample(sample) for sample in samples])
    return folder


def words(folder, task="TextClassification", settings=None, **options):
    """Adds up each word's logits: "good" is positive and "bad" negative."""
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["each"]),
        helper.make_node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
        helper.make_node("Unsqueeze", ["mask", "last"], ["column"]),
        helper.make_node("Mul", ["each", "column"], ["tokens"]),
        helper.make_node("ReduceSum", ["tokens", "second"], ["logits"], keepdims=0),
        helper.make_node("Gather", ["tokens", "one"], ["starts"], axis=2),
        helper.make_node("Identity", ["starts"], ["ends"]),
    ]
    shapes = {"logits": ["n", 2], "tokens": ["n", "t", 2], "starts": ["n", "t"], "ends": ["n", "t"]}
    used, labels, sample = {
        "TextClassification": (["logits"], ["negative", "positive"], {"text": "good film"}),
        "TokenClassification": (["tokens"], ["O", "B-PRAISE"], {"text": "good film"}),
        "Reranking": (["logits"], [], {"text": "film", "textPair": "good film"}),
        "Embedding": (["tokens"], [], {"text": "good film"}),
        "QuestionAnswering": (["starts", "ends"], [], {"question": "film", "context": "bad good"}),
    }[task]
    text = TextSettings(
        inputs=[TextInput(name="input_ids", holds="ids"), TextInput(name="attention_mask", holds="mask")],
        max_length=64,
    )
    return write(
        folder,
        nodes,
        [(name, TensorProto.INT64, ["n", "t"]) for name in ("input_ids", "attention_mask")],
        [(name, TensorProto.FLOAT, shapes[name]) for name in used],
        {"table": _LOGITS, "last": np.array([2]), "second": np.array([1]), "one": np.array(1)},
        TaskSettings(**{"task": task, "labels": labels, "outputs": used, "text": text, **(settings or {})}),
        [sample],
        **options,
    )


def picture(colour, kind="PNG", size=(12, 10)):
    buffer = io.BytesIO()
    Image.new("RGB", size, colour).save(buffer, kind)
    return buffer.getvalue()


def colours(folder, **options):
    """Names the brightest channel."""
    rows = options.get("fixed_batch_size") or "n"
    image = ImageSettings(input="pixels", height=8, width=8, resize=8, scale=[1 / 64] * 3, offset=[0] * 3)
    return write(
        folder,
        [helper.make_node("ReduceMean", ["pixels"], ["logits"], axes=[2, 3], keepdims=0)],
        [("pixels", TensorProto.FLOAT, [rows, 3, 8, 8])],
        [("logits", TensorProto.FLOAT, [rows, 3])],
        {},
        TaskSettings(
            task="ImageClassification", labels=["red", "lime", "blue"], outputs=["logits"], image=image
        ),
        [{"image": picture(colour)} for colour in ("red", "blue")],
        **options,
    )


def extremes(datatype):
    """Two rows of a datatype's most awkward values."""
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return np.array([["", "naïve"], ['"[\\', "字"]], object)
    if datatype == "BOOL":
        return np.array([[True, False], [False, True]])
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.array([[limits.min, limits.max], [0, 1]], dtype)


def echo(folder):
    """Gives back an input of every datatype: `FP32` as `same_FP32`, and so on."""
    types = {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in DTYPES.items()}
    specs = [TensorSpec(name=name, dtype=dtype.name, shape=[-1, 2]) for name, dtype in DTYPES.items()]
    sample = {name: np.ones((1, 2), dtype) for name, dtype in DTYPES.items()} | {
        "BYTES": np.array([["a", "b"]])
    }
    return write(
        folder,
        [helper.make_node("Identity", [name], [f"same_{name}"]) for name in types],
        [(name, kind, ["n", 2]) for name, kind in types.items()],
        [(f"same_{name}", kind, ["n", 2]) for name, kind in types.items()],
        {},
        TaskSettings(task="Tensors", tensors=specs),
        [sample],
    )


def centred(folder, **options):
    """Subtracts the whole batch's mean, so that the other rows in the batch change an answer."""
    return write(
        folder,
        [helper.make_node("ReduceMean", ["x"], ["mean"]), helper.make_node("Sub", ["x", "mean"], ["y"])],
        [("x", TensorProto.FLOAT, ["n", 2])],
        [("y", TensorProto.FLOAT, ["n", 2])],
        {},
        TaskSettings(task="Tensors", tensors=[TensorSpec(name="x", dtype="float32", shape=[-1, 2])]),
        [{"x": np.array([row], np.float32)} for row in ([1, 3], [20, 40])],
        **options,
    )
