"""Options that only the RNGD target has, and the other sections' options that it cannot honour."""

from functools import reduce
from typing import Any, Literal

from pydantic import Field

from quantfleet_api.schema import Rule, Section, excludes
from quantfleet_api.spec.data import Source


class Rngd(Section):
    tensor_parallel_size: int | None = Field(default=None, ge=1, le=64)
    """How many processing elements share the model. One RNGD has 8, so 32 takes four devices. When unset,
    what Furiosa's tools choose. Most model sizes have kernels for that value alone."""
    max_model_length: int | None = Field(default=None, ge=128, le=1_048_576)
    """The most tokens of a prompt and its answer together. When unset, the model's own limit, or that of
    Furiosa's kernels if it is lower."""
    allow_nearest_entry: bool = False
    """Whether to build a size that Furiosa does not list, with the settings of the nearest one that it
    does. Such kernels may be slow, or may not compile."""
    optimization_level: Literal["O0", "O1", "O2", "O3"] = "O3"
    """How many of Furiosa's batch and context sizes get a kernel of their own: from O0, the fewest that can
    serve, to O3, all. Fewer compile sooner and serve more slowly. Furiosa publishes only O3."""
    precision: Literal["FP8", "BF16"] = "FP8"
    """BF16 leaves a Llama's weights in bfloat16: it loses next to nothing, and takes twice the memory."""
    kernels: Source | None = None
    """A bundle (.fxb) for the model's architecture. When unset, the build takes the one that Furiosa
    publishes if it fits, and otherwise compiles one."""
    as_published: bool = False
    """Serves one of Furiosa's repositories, or a copy of it, unchanged and with its own kernels.
    Nothing scores the model: it has no gate, and its status, report and signature say so."""

    rules = (
        excludes(
            "asPublished",
            "precision optimizationLevel allowNearestEntry",
            "converts and compiles nothing; remove precision, optimizationLevel, allowNearestEntry",
            when=True,
        ),
    )


def _is_set(spec: Any, path: str) -> bool:
    def step(written: Any, name: str) -> Any:
        return written.get(name) if isinstance(written, dict) else None

    section, *names = path.split(".")
    return spec.has(section) and reduce(step, names, getattr(spec, section).as_written()) is not None


def _has(path: str) -> str:
    names = path.split(".")
    return " && ".join(f"has(self.{'.'.join(names[: end + 1])})" for end in range(len(names)))


def _refused(parent: str, names: str, why: str, *, with_rngd: bool = True) -> Rule:
    paths = [f"{parent}.{name}".lstrip(".") for name in names.split()]
    any_set = " || ".join(f"has(self.{path})" for path in paths)
    return Rule(
        field=parent or "target",
        message=f"{why}; remove {', '.join(names.split())}",
        cel=f"self.target {'!=' if with_rngd else '=='} 'RNGD' || "
        + (f"!({_has(parent)} && ({any_set}))" if parent else f"!({any_set})"),
        holds=lambda s: (s.target == "RNGD") != with_rngd or not any(_is_set(s, path) for path in paths),
    )


def _data_rules(data: str) -> tuple[Rule, ...]:
    return (
        _refused(data, "labelMap firstClassIndex ignoreLabels", "a language model's data has no labels"),
        _refused(
            f"{data}.columns",
            "textPair image question context tokens label",
            "RNGD reads the columns text, messages, or prompt and completion",
        ),
        _refused(f"{data}.columns", "messages prompt completion", "only RNGD reads chats", with_rngd=False),
    )


_AS_PUBLISHED = f"({_has('rngd.asPublished')} && self.rngd.asPublished)"

RULES = (
    Rule(
        field="rngd",
        message="applies only with target: RNGD",
        cel="!has(self.rngd) || self.target == 'RNGD'",
        holds=lambda s: not s.has("rngd") or s.target == "RNGD",
    ),
    Rule(
        field="gate",
        message="needs text to score the model on; set gate.data, or calibration.data",
        cel=f"self.target != 'RNGD' || has(self.artifact) || has(self.calibration) || ({_has('gate.data')})"
        f" || {_AS_PUBLISHED}",
        holds=lambda s: (
            s.target != "RNGD"
            or s.has("artifact", "calibration")
            or s.gate.has("data")
            or s.rngd.as_published
        ),
    ),
    Rule(
        field="rngd",
        message="asPublished scores nothing, so no limit could be checked; remove gate and calibration, "
        "or remove asPublished to have the model scored",
        cel=f"!{_AS_PUBLISHED} || !(has(self.gate) || has(self.calibration))",
        holds=lambda s: not (s.rngd.as_published and s.has("gate", "calibration")),
    ),
    _refused(
        "", "optimization quantization report", "RNGD has one FP8 format for each family, and no ONNX graph"
    ),
    _refused(
        "model",
        "task file output labels maxLength stride allowNoAnswer pooling normalize prompts image "
        "imagePreprocessing detection",
        "RNGD builds only language models that generate text, and asPublished leaves these to furiosa-llm",
    ),
    _refused("model", "trustRemoteCode allowPickle", "RNGD reads only safetensors and runs no model's code"),
    _refused(
        "calibration", "method symmetric percentile", "an FP8 scale always comes from the largest value"
    ),
    _refused(
        "gate",
        "metric maxDropPoints minAgreementPercent minSamples maxSamples",
        "RNGD is gated on perplexity, KL divergence and top-1 agreement, over minTokens to maxTokens",
    ),
    _refused(
        "gate",
        "minScore maxClassDropPoints slices minNeighborsPercent",
        "a language model has no score in percent, and maxPerplexity is its floor",
    ),
    _refused(
        "gate",
        "maxPerplexityIncreasePercent maxKLDivergence minTop1AgreementPercent maxPerplexity minTokens "
        "maxTokens sequenceLength original",
        "only RNGD is gated as a language model",
        with_rngd=False,
    ),
    _refused("serving.server", "threads workers", "furiosa-llm schedules its own work"),
    _refused("serving.server", "tls accessLog", "a language model's server has neither; a Gateway has both"),
    _refused("serving.service", "grpcPort", "a language model is served over HTTP alone"),
    _refused(
        "serving.server",
        "toolCallParser reasoningParser",
        "only RNGD serves language models",
        with_rngd=False,
    ),
    _refused(
        "serving.server",
        "chatTemplateKwargs pipelineParallelSize",
        "only RNGD has furiosa-llm's options",
        with_rngd=False,
    ),
    *_data_rules("calibration.data"),
    *_data_rules("gate.data"),
)
"""Rules of the whole spec."""
