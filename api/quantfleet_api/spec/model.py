"""The float model, and how it becomes ONNX."""

from typing import Annotated, Literal

from pydantic import Field

from quantfleet_api.schema import Rule, Section, excludes
from quantfleet_api.spec.data import Source

TaskName = Literal[
    "TextClassification",
    "TokenClassification",
    "QuestionAnswering",
    "ImageClassification",
    "ObjectDetection",
    "Embedding",
    "ImageEmbedding",
    "Reranking",
    "Tensors",
]
Pooling = Literal["Mean", "CLS", "Max", "MeanSqrtLength", "WeightedMean", "LastToken"]
DetectorLayout = Literal["YOLOv5", "YOLOv8", "EndToEnd", "DETR"]
Fusion = Literal["Attention", "EmbedLayerNorm", "SkipLayerNorm", "LayerNorm", "Gelu", "BiasGelu"]

_Name = Annotated[str, Field(min_length=1, max_length=1024)]
_Pixels = Annotated[int, Field(ge=1, le=8192)]


class ImageInput(Section):
    height: _Pixels | None = None
    """The height of the model's input."""
    width: _Pixels | None = None
    """The width of the model's input."""
    fit: Literal["Stretch", "Letterbox", "Crop"] | None = None
    """How a picture meets that size: stretched, scaled whole onto a grey ground, or scaled to cover it and
    cropped. For a model with no preprocessing of its own, Letterbox if it is a YOLO, and Stretch if not."""
    resize_shorter_edge: _Pixels | None = None
    """Scales a picture's shorter edge to this, then crops the centre."""
    interpolation: Literal["Nearest", "Bilinear", "Bicubic", "Lanczos"] | None = None
    """The filter that resizes. Bilinear for a model with no preprocessing of its own."""
    mean: list[float] | None = Field(default=None, min_length=1, max_length=3)
    """Subtracted from pixels that run from 0 to 1: one value, or one for each of the model's channels."""
    std: list[Annotated[float, Field(gt=0)]] | None = Field(default=None, min_length=1, max_length=3)
    """Divides pixels after `mean`: one value, or one for each of the model's channels."""
    colors: Literal["RGB", "BGR", "Greyscale"] | None = None
    """The model's channels. When unset, Greyscale for one channel and RGB for three."""
    layout: Literal["NCHW", "NHWC"] | None = None
    """The order of an ONNX input's axes. Read from its shape when unset."""

    rules = (
        Rule(
            field="width",
            message="height and width go together; set both or neither",
            cel="has(self.height) == has(self.width)",
            holds=lambda i: i.has("height") == i.has("width"),
        ),
        Rule(
            field="resizeShorterEdge",
            message="crops the picture; remove it, or set fit: Crop",
            cel="!has(self.resizeShorterEdge) || !has(self.fit) || self.fit == 'Crop'",
            holds=lambda i: i.resize_shorter_edge is None or i.fit in (None, "Crop"),
        ),
    )


class Detection(Section):
    layout: DetectorLayout | None = None
    """What the outputs hold. YOLOv5: centre, size, objectness and a score for each class. YOLOv8, and later
    ones: the same without objectness. EndToEnd: corners, score and class, after suppression. DETR: logits
    and boxes. Read from the model when unset."""
    score_threshold: float | None = Field(default=None, gt=0, le=1)
    """The least score of a detection, where a request sets none. 0.25 when unset, and 0.5 for DETR."""
    overlap_threshold: float | None = Field(default=None, ge=0, le=1)
    """A box is dropped if its intersection over union with a better one of its class is above this, where
    a request sets no other. When unset, 0.7 for YOLOv5 and YOLOv8, and no box is dropped for the others."""
    clip: bool = False
    """Whether boxes are cut off at the picture's edges, in the gate as in the server."""


class ModelSource(Source):
    task: TaskName | None = None
    """What the model does. Inferred from the model when unset."""
    file: str | None = Field(default=None, max_length=1024, pattern=r"^.+\.onnx$")
    """The ONNX file to use, relative to `uri`. Needed where there are several, or PyTorch weights too."""
    output: _Name | None = None
    """The output of an ONNX model that answers come from. Needed where several would do."""
    labels: list[_Name] | None = Field(default=None, min_length=1, max_length=32768)
    """The names of the classes, tags or a regression's outputs, by index, in place of the model's own."""
    max_length: int | None = Field(default=None, ge=8, le=131072)
    """The most tokens in one row. The model's own limit when unset, or at most 384 for questions."""
    stride: int | None = Field(default=None, ge=0, le=65536)
    """How many tokens the windows of a long text share, for QuestionAnswering and TokenClassification.
    128 when unset, and never over half of a window."""
    allow_no_answer: bool = False
    """Whether QuestionAnswering may answer with an empty text, for a model trained as on SQuAD 2."""
    pooling: Pooling | None = None
    """How token vectors become an Embedding. When unset, as sentence-transformers saved it, or Mean."""
    normalize: bool | None = None
    """Whether an Embedding is scaled to length 1. When unset, as sentence-transformers saved it, or not."""
    prompts: dict[str, Annotated[str, Field(max_length=4096)]] | None = Field(default=None, max_length=32)
    """What an Embedding puts before a text, by name, beside those that sentence-transformers saved. A
    request names one, and the gate searches with `query` and `document`."""
    image: ImageInput | None = None
    """How a picture becomes the model's input. What is set here replaces the model's own preprocessing."""
    image_preprocessing: Literal["Exact", "Fast"] | None = None
    """Exact gives the model the very pixels of its own preprocessing. Fast decodes JPEGs at a reduced scale
    and gives nearly those. When unset, Fast if most of the gate's pictures are JPEGs and it passes so."""
    detection: Detection | None = None
    """How a detector's outputs become boxes."""
    trust_remote_code: bool = False
    """Whether Python code that comes with the model may run in the build. Pin a revision if so."""
    allow_pickle: bool = False
    """Whether weights may be read from pytorch_model.bin, a pickle, where there are no safetensors."""


class Optimization(Section):
    enabled: bool = True
    """Whether to simplify the float graph before it is quantized."""
    opset: int | None = Field(default=None, ge=13, le=23)
    """The ONNX opset. When unset, 17 for an export, an ONNX file's own, or the target's highest."""
    inline_functions: bool = True
    """Whether calls to the model's functions are replaced by their bodies."""
    fold_constants: bool = True
    """Whether what depends on no input is computed once."""
    fold_input_size_limit: int = Field(default=8192, ge=0, le=2**31 - 1)
    """Operators with an input of more elements than this are not folded."""
    fold_output_size_limit: int = Field(default=262144, ge=0, le=2**31 - 1)
    """Operators that would grow the model by more elements than this are not folded."""
    rewrite: bool = True
    """Whether patterns are replaced by simpler ones, such as batch normalization into its convolution."""
    remove_dead_code: bool = True
    """Whether nodes and weights that no output needs are removed."""
    deduplicate_initializers: bool = True
    """Whether equal weights are stored once."""
    eliminate_common_subexpressions: bool = True
    """Whether equal computations are done once."""
    iterations: int = Field(default=2, ge=1, le=20)
    """The most rounds of folding and rewriting."""
    fusions: list[Fusion] = Field(default=[], max_length=6)
    """Transformer blocks to turn into ONNX Runtime's fused operators. CPU only. EmbedLayerNorm brings
    Attention with it."""

    rules = (
        excludes(
            "enabled",
            "inlineFunctions foldConstants foldInputSizeLimit foldOutputSizeLimit rewrite removeDeadCode "
            "deduplicateInitializers eliminateCommonSubexpressions iterations fusions",
            "false leaves the other options without effect; remove them (opset may stay)",
            when=False,
        ),
        Rule(
            field="removeDeadCode",
            message="false is without effect while rewriting removes dead code too; set rewrite: false",
            cel="!has(self.removeDeadCode) || self.removeDeadCode || (has(self.rewrite) && !self.rewrite)",
            holds=lambda o: o.remove_dead_code or not o.rewrite,
        ),
        excludes(
            "foldConstants",
            "foldInputSizeLimit foldOutputSizeLimit",
            "false leaves foldInputSizeLimit and foldOutputSizeLimit without effect; remove them",
            when=False,
        ),
    )
