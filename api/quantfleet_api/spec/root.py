"""The spec of a QuantizedModel: its sections, and the rules between them."""

from typing import Any, Literal

from pydantic import Field

from quantfleet_api.schema import STORED_DEFAULT, Rule, Section, excludes
from quantfleet_api.spec.data import SecretRef, Source
from quantfleet_api.spec.gate import Gate
from quantfleet_api.spec.jobs import Jobs
from quantfleet_api.spec.model import ModelSource, Optimization
from quantfleet_api.spec.quantization import Calibration, Quantization
from quantfleet_api.spec.report import Report
from quantfleet_api.spec.rngd import RULES as RNGD_RULES
from quantfleet_api.spec.rngd import Rngd
from quantfleet_api.spec.serving import Serving
from quantfleet_api.spec.warboy import Warboy

TargetName = Literal["CPU", "Warboy", "RNGD"]

_BUILD_SECTIONS = ("model", "optimization", "calibration", "quantization", "gate", "report", "warboy", "rngd")


class ArtifactSource(Section):
    uri: str = Field(max_length=2048, pattern=r"^(oci://)?[^/@\s]+/[^@\s]+@sha256:[0-9a-f]{64}$")
    """The artifact, by digest: oci://REGISTRY/REPOSITORY@sha256:DIGEST."""
    secret_ref: SecretRef | None = None
    """A Secret of type kubernetes.io/dockerconfigjson with the registry's credentials."""
    plain_http: bool = False
    """Whether the registry speaks HTTP without TLS."""
    allow_unscored: bool = False
    """Whether to take an artifact of `rngd.asPublished`, which has passed no gate."""


class BuildSpec(Section):
    """A spec that builds its own artifact, as the stages see it."""

    target: TargetName
    model: ModelSource
    optimization: Optimization = Optimization()
    calibration: Calibration
    quantization: Quantization = Quantization()
    gate: Gate = Gate()
    report: Report = Report()
    warboy: Warboy = Warboy()


class RngdSpec(Section):
    """The same for RNGD, where only some families need calibration."""

    target: Literal["RNGD"]
    model: ModelSource
    calibration: Calibration | None = None
    gate: Gate = Gate()
    rngd: Rngd = Rngd()


class Spec(Section):
    target: TargetName
    """The hardware that the model is quantized for and served on."""
    model: ModelSource | None = None
    """The float model."""
    optimization: Optimization = Optimization()
    """How the float model is exported and simplified."""
    calibration: Calibration | None = None
    """The data and the method that tensor ranges come from."""
    quantization: Quantization = Quantization()
    """The recipe. Whatever is Auto or unset is searched; whatever is set is obeyed."""
    gate: Gate = Gate()
    """The accuracy that the quantized model must prove before it takes traffic."""
    report: Report = Report()
    """What the build's report measures."""
    warboy: Warboy = Warboy()
    """Options of the Warboy target."""
    rngd: Rngd = Rngd()
    """Options of the RNGD target."""
    artifact: ArtifactSource | None = None
    """Serves what another cluster built, in place of the build sections."""
    jobs: Jobs = Jobs()
    """Where and how the build's Jobs run. A change here rebuilds nothing."""
    serving: Serving = Field(default=Serving(), json_schema_extra=STORED_DEFAULT)
    """Where and how the model is served. A change here rebuilds nothing."""
    suspend: bool = False
    """Pauses builds and rollouts. What is serving keeps serving."""

    rules = (
        Rule(
            field="model",
            message="is required, unless artifact is set",
            cel="has(self.artifact) || has(self.model)",
            holds=lambda s: s.has("artifact", "model"),
        ),
        Rule(
            field="calibration",
            message="is required, unless artifact is set",
            cel="has(self.artifact) || has(self.calibration) || self.target == 'RNGD'",
            holds=lambda s: s.has("artifact", "calibration") or s.target == "RNGD",
        ),
        excludes(
            "artifact",
            " ".join(_BUILD_SECTIONS),
            f"replaces the build sections; remove {', '.join(_BUILD_SECTIONS)}",
        ),
        Rule(
            field="warboy",
            message="applies only with target: Warboy",
            cel="!has(self.warboy) || self.target == 'Warboy'",
            holds=lambda s: not s.has("warboy") or s.target == "Warboy",
        ),
        Rule(
            field="quantization",
            message="Warboy runs only statically quantized models; set approach to Auto or Static",
            cel="self.target != 'Warboy' || !has(self.quantization) || !has(self.quantization.approach)"
            " || self.quantization.approach in ['Auto', 'Static']",
            holds=lambda s: s.target != "Warboy" or s.quantization.approach in ("Auto", "Static"),
        ),
        Rule(
            field="serving",
            message="devices applies only to an NPU target",
            cel="self.target != 'CPU' || !has(self.serving) || !has(self.serving.devices)",
            holds=lambda s: s.target != "CPU" or not s.serving.has("devices"),
        ),
        *RNGD_RULES,
    )

    def build_fields(self) -> dict[str, Any]:
        """What decides the artifact, as the user wrote it. The build ID hashes this."""
        return {k: v for k, v in self.as_written().items() if k in ("target", "artifact", *_BUILD_SECTIONS)}

    def sources(self) -> list[Source]:
        """Every model and data source, for whoever mounts their volumes and Secrets."""
        data = (self.calibration and self.calibration.data, self.gate.data)
        found = (self.model, *data, self.gate.original, self.rngd.kernels)
        return [source for source in found if source]
