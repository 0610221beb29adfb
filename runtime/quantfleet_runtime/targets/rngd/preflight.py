"""Decides from config.json alone, before any weights are downloaded, whether and how a model is built."""

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

from quantfleet_api.devices import RNGD_ELEMENTS, rngds_for
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.schema import Record
from quantfleet_api.spec.rngd import Rngd
from quantfleet_runtime.targets.rngd.config import patched_config
from quantfleet_runtime.targets.rngd.families import (
    LLAMA,
    Config,
    Family,
    Format,
    Size,
    family_of,
    unsupported,
)
from quantfleet_runtime.targets.rngd.fxb import HOW_TO_GET_IT, Fxb, find_fxb, release_of, require_fxb

log = logging.getLogger(__name__)

_SHORTEST_KERNELS = 1024
"""Furiosa's presets have no decoding kernel for a shorter context."""


class Plan(Record):
    family: str
    size: str | None = None
    """None for a size that Furiosa does not list."""
    format: Format
    fp8_kv_cache: bool
    already_quantized: bool
    config: dict[str, Any]
    """The checkpoint's config.json."""
    tensor_parallel_size: int
    max_model_length: int
    optimization_level: str
    tools: str | None = None
    """The version of the `fxb` whose dry run passed. None if there was none."""
    warnings: tuple[str, ...] = ()

    @property
    def devices(self) -> int:
        return rngds_for(self.tensor_parallel_size)

    @property
    def calibrates(self) -> bool:
        return self.format == "static" and not self.already_quantized

    @property
    def bfloat16(self) -> bool:
        return self.format == "bfloat16"

    @property
    def release(self) -> str | None:
        return release_of(self.tools)

    def warned(self, warning: str) -> "Plan":
        return self.model_copy(update={"warnings": (*self.warnings, warning)})

    def build_options(self) -> list[str]:
        """For `fxb build`."""
        shortest = min(_SHORTEST_KERNELS, self.config["max_position_embeddings"])
        return [
            f"--tensor-parallel-size={self.tensor_parallel_size}",
            f"--max-model-len={max(self.max_model_length, shortest)}",
            f"--optim-level={self.optimization_level}",
            # The sampler is experimental, and is compiled with the reference model's end tokens.
            "--no-enable-sampler",
        ]


def preflight(config: Any, options: Rngd, simulate: bool, scratch: Path) -> Plan:
    if not isinstance(config, dict):
        raise Failure(Cause.INVALID_MODEL, "config.json does not hold a JSON object")
    plan = _from_table(config, options)
    if fxb := find_fxb() if simulate else require_fxb():
        return _dry_run(fxb, plan, options, simulate, scratch)
    return plan.warned(f"Furiosa's dry run did not run, because fxb is not installed. {HOW_TO_GET_IT}")


def _from_table(original: Config, options: Rngd) -> Plan:
    bfloat16 = options.precision == "BF16"
    family, config = family_of(original, bfloat16), patched_config(original, bfloat16)
    size = family.listed_size(config)
    plan = Plan(
        family=family.name,
        size=size.name if size else None,
        format=family.format,
        fp8_kv_cache=family.fp8_kv_cache,
        already_quantized=bool(original.get("quantization_config")),
        config=config,
        tensor_parallel_size=_tensor_parallel_size(family.nearest_size(config), family, options),
        max_model_length=_context_length(config, family, options),
        optimization_level=options.optimization_level,
    )
    if dropped := sorted(original.keys() - config.keys() - {"rope_parameters"}):
        log.info(
            "Leaving out of config.json, as Furiosa's kernels have no use for them: %s", ", ".join(dropped)
        )
    return plan if size else _unlisted(plan, options)


def _tensor_parallel_size(size: Size, family: Family, options: Rngd) -> int:
    if options.tensor_parallel_size not in (None, *size.tensor_parallel_sizes):
        written_for = " or ".join(map(str, sorted(size.tensor_parallel_sizes)))
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"rngd.tensorParallelSize is {options.tensor_parallel_size}, but Furiosa's kernels for "
            f"{family.name} {size.name} take {written_for} processing elements, at {RNGD_ELEMENTS} a "
            "device. Leave it unset, and add replicas to use more devices",
        )
    return options.tensor_parallel_size or size.tensor_parallel_sizes[0]


def _context_length(config: Config, family: Family, options: Rngd) -> int:
    longest: int = min(config["max_position_embeddings"], family.longest_context)
    if (options.max_model_length or 0) > longest:
        limit = "the model's max_position_embeddings"
        if longest < config["max_position_embeddings"]:
            limit = f"the longest context of Furiosa's kernels for {family.name}"
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"rngd.maxModelLength is {options.max_model_length}, but {limit} is {longest}; lower it",
        )
    return options.max_model_length or longest


def _unlisted(plan: Plan, options: Rngd) -> Plan:
    fact = (
        f"Furiosa lists no {'bfloat16 ' * plan.bfloat16}{plan.family} model "
        f"with hidden_size {plan.config['hidden_size']}, "
        f"intermediate_size {plan.config['intermediate_size']} and {plan.config['num_hidden_layers']} layers"
    )
    if not options.allow_nearest_entry:
        raise unsupported(f"{fact}; set rngd.allowNearestEntry to try the nearest entry's settings")
    warning = f"{fact}, so the nearest entry's settings are used. Its kernels may be slow, or may not compile"
    return plan.model_copy(update={"size": None}).warned(warning)


def _dry_run(fxb: Fxb, plan: Plan, options: Rngd, simulate: bool, scratch: Path) -> Plan:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        version = fxb.version(folder)
        log.info("Checking config.json with the dry run of fxb %s", version)
        (folder / "config.json").write_text(json.dumps(plan.config))
        arguments = ("./", "kernels.fxb", "--dry-run", "--dump-tc=sources", *plan.build_options())
        outcome = fxb.run("build", *arguments, folder=folder)
        sources = "".join(file.read_text(errors="replace") for file in folder.glob("sources/*"))
    if outcome.status < 0:
        raise Failure(Cause.COMPILE_FAILED, f"`fxb build --dry-run` did not finish: {outcome.error()}")
    if outcome.status:
        raise unsupported(f"`fxb build --dry-run` refuses the model: {outcome.error().rstrip('.')}")
    if plan.size and "nearest entry" in outcome.output:
        plan = _unlisted(plan, options)
    if misfit := _misfit(sources, plan):
        fact = f"fxb {version} would compile {misfit}"
        if not simulate:
            raise unsupported(fact)
        plan = plan.warned(f"{fact}. As it is, the model can be simulated, but not built for a device")
    return plan.model_copy(update={"tools": version})


def _misfit(sources: str, plan: Plan) -> str | None:
    """For an unlisted size, fxb takes another model's kernels and does not say whether they fit."""
    if plan.bfloat16 and "f8_e4" in sources:
        return "FP8 kernels for this size, which cannot read bfloat16 weights; remove rngd.precision"
    if not plan.bfloat16 and "f8_e4" not in sources:
        fix = "; set rngd.precision to BF16" if plan.family == LLAMA.name else ""
        return f"bfloat16 kernels for this size, which cannot read FP8 weights{fix}"
    # The queries are split over the devices.
    if others := {int(count) for count in re.findall(r"Dq_OUTER=(\d+)", sources)} - {plan.devices}:
        return f"kernels for {max(others)} devices for this size, into a bundle for {plan.devices}"
    return None
