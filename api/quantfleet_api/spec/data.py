"""Where models and data come from."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, WithJsonSchema, field_validator

from quantfleet_api.schema import Rule, Section, excludes

SCHEMES = ("hf", "s3", "gs", "az", "oci", "http", "https", "pvc", "configmap")
MLFLOW = "models:/"

ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
ColumnName = Annotated[str, Field(min_length=1, max_length=256)]
ClassReference = Annotated[int | str, WithJsonSchema({"x-kubernetes-int-or-string": True})]
DataFormat = Literal[
    "CSV",
    "JSON",
    "JSONLines",
    "Parquet",
    "Arrow",
    "Excel",
    "Text",
    "CoNLL",
    "NPZ",
    "ImageFolder",
    "COCO",
    "YOLO",
]
BoxFormat = Literal["XYWH", "XYXY", "CXCYWH"]

_REMOTE_URI = f"^(({'|'.join(SCHEMES)})://.|{MLFLOW}[^/])"
_VOLUME = "(pvc|configmap)://"
_VOLUME_URI = _VOLUME + "([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?)(/|$)"


class SecretRef(Section):
    name: ObjectName
    """The name of a Secret in the resource's namespace."""


class Source(Section):
    uri: str = Field(min_length=1, max_length=2048)
    """Where to read from: hf://, s3://, gs://, az://, oci://, https://, pvc://, configmap:// or MLflow's
    models:/."""
    secret_ref: SecretRef | None = None
    """A Secret with the source's credentials."""
    sha256: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$", max_length=64)
    """The checksum that a single file or archive must have."""
    use_metadata_server: bool = False
    """For s3://, gs:// and az://: without other credentials, ask the cloud's metadata server for an
    identity (GKE Workload Identity, a node's role) instead of reading anonymously."""
    plain_http: bool = False
    """For oci://: the registry has no TLS."""

    rules: ClassVar[tuple[Rule, ...]] = (
        Rule(
            field="uri",
            message=f"must start with one of {', '.join(s + '://' for s in SCHEMES)}, {MLFLOW}; "
            "local paths work only with `quantfleet build` and `quantfleet run`",
            cel=f"self.uri.matches('{_REMOTE_URI}')",
            holds=lambda s: bool(re.match(_REMOTE_URI, s.uri)),
            cluster_only=True,
        ),
        Rule(
            field="uri",
            message="must name a claim or a ConfigMap in lower case, as in pvc://NAME/PATH",
            cel=f"!self.uri.matches('^{_VOLUME}') || self.uri.matches('^{_VOLUME_URI}')",
            holds=lambda s: not re.match(_VOLUME, s.uri) or mounted(s) is not None,
        ),
        Rule(
            field="useMetadataServer",
            message="applies only to s3://, gs:// and az://",
            cel="!has(self.useMetadataServer) || !self.useMetadataServer"
            " || self.uri.matches('^(s3|gs|az)://')",
            holds=lambda s: not s.use_metadata_server or s.uri.startswith(("s3://", "gs://", "az://")),
        ),
        Rule(
            field="plainHttp",
            message="applies only to oci://",
            cel="!has(self.plainHttp) || !self.plainHttp || self.uri.startsWith('oci://')",
            holds=lambda s: not s.plain_http or s.uri.startswith("oci://"),
        ),
    )


def scheme_of(uri: str) -> str:
    """A path has the scheme "file"."""
    if uri.startswith(MLFLOW):
        return "models"
    return uri.partition("://")[0] if "://" in uri else "file"


def mounted(source: Source) -> tuple[Literal["pvc", "configmap"], str] | None:
    """The kind and name of the volume that a Job needs at MOUNT_ROOT/KIND/NAME to read this source."""
    match = re.match(_VOLUME_URI, source.uri)
    if not match:
        return None
    return "pvc" if match[1] == "pvc" else "configmap", match[2]


def public_uri(uri: str) -> str:
    """The URI without the parts that can hold credentials: what messages and reports may show."""
    scheme, separator, rest = uri.partition("://")
    if not separator or scheme in ("pvc", "configmap"):
        return uri
    if scheme == "hf":  # Here @ also starts a revision.
        return "hf://" + re.sub(r"^(?:[^/@]*:[^/@]*|hf_\w{30,})@|\?.*", "", rest)
    # The second form is a password with an unescaped / ? or #, which no parser would take for one.
    rest = re.sub(r"^[^/?#]*@|^[^/:@\[]*:(?!\d+([/?#]|$))[^@]*@", "", rest)
    return f"{scheme}://{re.split('[?#]', rest)[0]}"


class Columns(Section):
    text: ColumnName | None = None
    """The text, or the first text of a pair."""
    text_pair: ColumnName | None = None
    """The second text of a pair."""
    image: ColumnName | None = None
    """The image, or the name of its file."""
    question: ColumnName | None = None
    """The question, for question answering."""
    context: ColumnName | None = None
    """The passage that holds the answer, for question answering."""
    tokens: ColumnName | None = None
    """The words of a sentence, for token classification."""
    features: list[ColumnName] | None = Field(default=None, min_length=1, max_length=4096)
    """For a model of tensors: the columns that fill its inputs, in the order that it was trained on."""
    label: ColumnName | None = None
    """The expected answer: a class, a score, a tag per word, or the accepted answers."""
    messages: ColumnName | None = None
    """For RNGD: a chat, as a list of turns with role and content (OpenAI) or from and value (ShareGPT)."""
    prompt: ColumnName | None = None
    """For RNGD: what the user says, in a chat of one exchange."""
    completion: ColumnName | None = None
    """For RNGD: what the assistant answers to `prompt`."""

    rules = (
        Rule(
            field="completion",
            message="prompt and completion go together; set both or neither",
            cel="has(self.prompt) == has(self.completion)",
            holds=lambda c: c.has("prompt") == c.has("completion"),
        ),
        Rule(
            field="messages",
            message="a row is one text or one chat; set only one of text, messages and prompt",
            cel="[has(self.text), has(self.messages), has(self.prompt)].filter(x, x).size() <= 1",
            holds=lambda c: c.has("text") + c.has("messages") + c.has("prompt") <= 1,
        ),
    )


class DataSource(Source):
    split: str | None = Field(default=None, min_length=1, max_length=256)
    """The split to read, where the source has several. Unset, calibration prefers the training split
    and the gate the validation split."""
    config: str | None = Field(default=None, min_length=1, max_length=256)
    """The configuration (subset) of a Hugging Face data set, such as sst2 in GLUE, or a workbook's sheet."""
    format: DataFormat | None = None
    """The files' format, where their names do not tell it. CSV covers every separator."""
    columns: Columns = Columns()
    """Which column holds what, by name or by position from "1". Obvious columns are found without it."""
    header: bool | None = None
    """Whether a CSV or TSV file has a row of column names. Detected when unset."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """The character between the cells of a CSV or TSV file. Detected when unset."""
    encoding: str | None = Field(default=None, min_length=1, max_length=32)
    """The encoding of text files, such as cp1250. Detected when unset."""
    label_map: dict[str, ClassReference] = Field(default_factory=dict, max_length=30000)
    """From a label in the data to the model's class: its name, its index, or -1 for unlabelled."""
    first_class_index: int | None = Field(default=None, ge=0, le=1)
    """Declares that numeric labels are class indices, counted from this number."""
    box_format: BoxFormat | None = None
    """For a column of objects: whether a box is its left, top, width and height (XYWH), its left, top, right
    and bottom (XYXY), or its centre, width and height (CXCYWH). Needed where the boxes do not show it."""
    ignore_labels: bool = False
    """Read the data as unlabelled, whatever labels it has."""
    max_unreadable_percent: float = Field(default=5, ge=0, le=50)
    """The share of rows that may be unreadable. They are skipped and counted; more stop the build."""
    max_read_megabytes: int = Field(default=4000, ge=1, le=10_000_000)
    """Where a split's shards add up to more than this, only a seeded choice of them is fetched."""

    rules = (
        *Source.rules,
        excludes(
            "ignoreLabels",
            "labelMap firstClassIndex",
            "cannot be combined with labelMap or firstClassIndex",
            when=True,
        ),
    )

    @field_validator("label_map", mode="before")
    @classmethod
    def _keys_as_text(cls, value: Any) -> Any:
        # kubectl turns YAML's numeric and boolean keys into strings before the API server sees them.
        if not isinstance(value, dict):
            return value
        return {str(key).lower() if isinstance(key, int | float) else key: v for key, v in value.items()}
