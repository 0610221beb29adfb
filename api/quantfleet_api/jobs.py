"""The contract between the operator and a Job.

The operator puts a `JobRequest` in the environment and mounts what it names. The Job answers with
a `StageResult` in its termination message, and never talks to the Kubernetes API.
"""

from typing import Any, Literal

from pydantic import Field, model_validator

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.schema import Record

FORMAT_VERSION = 1

JOB_COMMAND = ("python", "-m", "quantfleet_runtime.job")
REQUEST_VARIABLE = "QUANTFLEET_REQUEST"
CPUS_VARIABLE = "QUANTFLEET_REQUESTED_CPUS"
"""The CPUs that a Job which compiles kernels has requested, rounded up. With no limit it sees the node's."""
TERMINATION_LOG = "/dev/termination-log"

MOUNT_ROOT = "/mnt/quantfleet"
"""Holds pvc/NAME, configmap/NAME and secret/NAME, for each that a source names."""

STORE_CREDENTIALS = "/var/run/quantfleet/store"
"""Holds `token` (a bearer token, read anew for each request) or `.dockerconfigjson`, or nothing.

A `ca.crt` beside them is trusted too.
"""

STORE_CA_VARIABLE = "QUANTFLEET_STORE_CA"
"""Certificates in PEM, which the client of registries trusts besides the public authorities."""

STORE_READ_AUDIENCE = "store.quantfleet.dev/read"
STORE_WRITE_AUDIENCE = "store.quantfleet.dev/write"
"""The bundled store takes service account tokens for these audiences, which the API server refuses."""

STORE_TOKEN_HEADER = "X-QuantFleet-Token"
"""Carries the token through the API server's proxy, which keeps `Authorization` for itself."""

SIGNING_KEY = "cosign.key"
SIGNING_PASSWORD = "cosign.password"
"""The keys of the signing Secret, which only the sign stage mounts."""

_TERMINATION_BYTES = 4000
"""Kubernetes cuts the start off a termination message over 4 KiB."""

_LONGEST_URI = 200

Stage = Literal["prepare", "calibrate", "quantize", "import", "sign"]
BUILD_STAGES: tuple[Stage, ...] = ("prepare", "calibrate", "quantize")


def signature_tag(digest: str) -> str:
    """Where cosign keeps an artifact's signatures, in the same repository."""
    return f"{digest.replace(':', '-')}.sig"


class JobRequest(Record):
    format_version: int = FORMAT_VERSION
    stage: Stage
    spec: dict[str, Any]
    """`Spec.build_fields()`."""
    simulate: bool = False
    repository: str
    """This namespace's repository in the store, such as http://store:5000/team-a."""
    inputs: dict[Stage, str] = Field(default_factory=dict)
    """The digests that the earlier stages reported."""
    baseline: str | None = None
    """For the quantize stage: the digest of the artifact that is serving."""
    served_before: list[str] | None = None
    """The artifacts of the kept revisions. Going back to one needs no comparison."""
    baseline_repository: str | None = None
    """Where that artifact is, if not in `repository`: the folder of the CLI's --baseline."""
    signing_secret: str | None = None
    """For the sign stage: the name of the mounted Secret."""
    trusted_keys: list[str] | None = None
    """For the import stage: public keys in PEM, of which one must have signed the artifact."""


class GateFigures(Record):
    passed: bool
    """Whether the quantized model is accurate enough to serve."""
    metric: str
    """What was scored. Without labels, agreement with the float model."""
    float_score: float = Field(alias="float")
    """The float model's score: in percent, or a perplexity, where lower is better."""
    quantized: float
    """The quantized model's score, in the same unit."""
    samples: int
    """How many rows were scored."""
    scored_on: Literal["Artifact", "Simulation"]
    """Whether the gate ran the artifact itself, or a simulation of the NPU."""
    tokens: int | None = None
    """For a language model: how many tokens were scored."""
    kl_divergence: float | None = None
    """For a language model: the mean KL divergence from the original, in nats."""
    top1_agreement_percent: float | None = None
    """For a language model: how often its likeliest next token is the original's."""

    def scores(self) -> str:
        """The figures as a phrase."""
        if self.tokens is None:
            return f"{self.metric} is {self.quantized:.2f}% quantized and {self.float_score:.2f}% in float"
        return (
            f"{self.metric} is {self.quantized:.2f} quantized and {self.float_score:.2f} in float, "
            f"KL divergence {self.kl_divergence:.4f}, top-1 agreement {self.top1_agreement_percent:.2f}%"
        )

    def extent(self) -> str:
        """How much was scored."""
        return f"{self.samples} rows" if self.tokens is None else f"{self.tokens} tokens"

    def in_brief(self) -> str:
        """For a line of a terminal."""
        line = f"{self.metric} {self.float_score:.2f} float, {self.quantized:.2f} quantized"
        if self.tokens is not None:
            line += f"; KL divergence {self.kl_divergence:.4f}; top-1 {self.top1_agreement_percent:.2f}%"
        return f"{'passed' if self.passed else 'FAILED'}: {line}"


class Unscored(Record):
    """Stands in place of a gate's figures, for a model that is served without one."""

    checked: list[str]
    """What the build did check."""
    not_checked: list[str]
    """What nobody checked."""

    def in_full(self) -> str:
        return f"not scored. Checked: {'; '.join(self.checked)}. Not checked: {'; '.join(self.not_checked)}"


class LanguageModel(Record):
    """What a pod needs to serve a language model."""

    devices: int
    """Whole RNGDs for one replica."""
    tensor_parallel_size: int
    """In processing elements."""
    max_model_length: int | None = None
    """None leaves it to the kernels."""
    release: str | None = Field(default=None, pattern=r"^[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}$")
    """Of the furiosa-llm that its kernels are for, such as 2026.4.0."""


class Origin(Record):
    """Where the float model came from."""

    uri: str
    """Without credentials or a query."""
    commit: str | None = None
    """The commit, or else the sha256 digest, of what was read."""

    @classmethod
    def of(cls, uri: str, commit: str | None = None) -> "Origin":
        """Short enough for a termination message."""
        return cls(uri=uri if len(uri) <= _LONGEST_URI else f"{uri[: _LONGEST_URI - 3]}...", commit=commit)


class ArtifactSummary(Record):
    """What the operator needs to know about an artifact that it never opens."""

    task: str
    recipe: str
    gate: GateFigures | None = None
    """None only with `unscored`. A release from before that field refuses such an artifact."""
    unscored: Unscored | None = None
    speedup: float | None = None
    size_bytes: int = 0
    simulation_only: bool = False
    processing_elements: int | None = None
    """For Warboy: how many the model was compiled for."""
    language_model: LanguageModel | None = None
    """For RNGD."""
    warnings: list[str] = Field(default_factory=list)
    advice: str | None = None
    """After a failed gate: the first thing to try, in a sentence."""
    origin: Origin | None = None

    @model_validator(mode="after")
    def _has_one_verdict(self) -> "ArtifactSummary":
        if (self.gate is None) == (self.unscored is None):
            raise ValueError("needs exactly one of gate and unscored")
        return self

    @property
    def servable(self) -> bool:
        """Whether it passed its gate, or its manifest chose to have none."""
        return self.gate.passed if self.gate else self.unscored is not None


class StageResult(Record):
    """A Job's termination message. A server that cannot start leaves one too."""

    format_version: int = FORMAT_VERSION
    cause: Cause | None = None
    """Unset on success."""
    message: str = ""
    digest: str | None = None
    """What the stage pushed. After a failed gate: the report alone, which no server accepts."""
    summary: ArtifactSummary | None = None

    @classmethod
    def of(cls, failure: Failure) -> "StageResult":
        # A file name that is not UTF-8 holds surrogates, which JSON cannot.
        message = failure.message.encode(errors="backslashreplace").decode()
        return cls(cause=failure.cause, message=message)._shortened()

    def as_termination_message(self) -> str:
        return self._shortened().as_json()

    def _shortened(self) -> "StageResult":
        result = self
        while len(result.as_json().encode()) > _TERMINATION_BYTES:
            summary = result.summary
            advice = (summary and summary.advice) or ""
            if summary and summary.warnings:
                update: dict[str, Any] = {
                    "summary": summary.model_copy(update={"warnings": summary.warnings[:-1]})
                }
            elif summary and len(advice) > max(len(result.message), 100):
                update = {"summary": summary.model_copy(update={"advice": _trimmed(advice)})}
            elif len(result.message) > 100:
                update = {"message": _trimmed(result.message)}
            else:
                break
            result = result.model_copy(update=update)
        return result


def _trimmed(text: str) -> str:
    return text[: len(text) * 9 // 10] + "..."
