"""Warboy's stages. `calibrate`, `quantize` and `compile` run in the SDK's Python 3.10 environment."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER, Execution
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.quantization.outcome import LayerSensitivity, Quantized
from quantfleet_runtime.targets.base import GraphTarget
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.targets.warboy import checks, sdk
from quantfleet_runtime.targets.warboy.blame import blame
from quantfleet_runtime.targets.warboy.calibration import (
    Calibrated,
    calibrate,
    calibrator_of,
    optimized_model,
    optimized_task,
)
from quantfleet_runtime.targets.warboy.compiler import compile_model, find_compiler
from quantfleet_runtime.targets.warboy.config import (
    COMPILER_INPUT,
    CONFIG,
    TAIL,
    CalibrationSettings,
    CompilerSettings,
    FuriosaConfig,
    Grid,
    Head,
    QuantizationSettings,
    read_config,
)
from quantfleet_runtime.targets.warboy.cut import with_tail
from quantfleet_runtime.targets.warboy.graph import MAX_OPSET, pure_inputs, spec_of
from quantfleet_runtime.targets.warboy.halves import joined
from quantfleet_runtime.targets.warboy.pixels import emit_pixels
from quantfleet_runtime.targets.warboy.recipes import Choice
from quantfleet_runtime.targets.warboy.search import choose
from quantfleet_runtime.targets.warboy.simulation import operator_uses, simulate
from quantfleet_runtime.tasks.settings import TaskSettings

log = logging.getLogger(__name__)


class WarboyTarget(GraphTarget):
    scored_on = "Simulation"
    max_opset = MAX_OPSET
    fixed_shapes = True

    def check_build(self, context: Context, task: str) -> None:
        checks.check_build(context.spec, task)

    def check_model(self, context: Context, model: Path) -> None:
        checks.check_model(context.spec, model)

    def calibration_inputs(self, context: Context) -> dict[str, Any]:
        spec, options = context.spec, context.spec.calibration
        inputs: dict[str, Any] = {"calibrator": calibrator_of(spec), "uint8Input": spec.warboy.uint8_input}
        # Outputs that are pixels stay on the device, so they move the cut.
        inputs["cut"] = [spec.warboy.cut_at, spec.warboy.uint8_pixel_outputs, spec.warboy.pixel_outputs]
        if inputs["calibrator"] == "Furiosa":  # Our statistics serve every method.
            inputs["method"] = [options.method, bool(options.symmetric), options.percentile]
        return inputs

    def calibrate(self, context: Context, prepared: Prepared, output: Path) -> None:
        if not context.simulate:
            find_compiler()
        calibrate(context.spec, prepared, context.scratch, Calibrated(output))

    def quantize(self, context: Context, prepared: Prepared, calibrated: Path, output: Path) -> Quantized:
        spec, options = context.spec, context.spec.warboy
        choice, search = choose(spec, prepared, Calibrated(calibrated), context.scratch)
        log.info("Quantizing with furiosa-quantizer: %s", choice.recipe.name)
        model, tail = choice.model, Calibrated(calibrated).read_tail()
        config = _write_simulation(spec, prepared, tail, choice, output)
        (output / CONFIG).write_text(config.as_json(indent=2) + "\n")
        (output / COMPILER_INPUT).write_bytes(
            sdk.quantize(
                model,
                choice.ranges,
                uint8_input=options.uint8_input,
                pixel_outputs=options.as_pixels(value.name for value in config.outputs),
            )
        )
        operators, warnings = operator_uses(model.graph), []
        if on_host := [use.op_type for use in operators if use.arithmetic == "not accelerated"]:
            warnings.append(
                f"Furiosa does not list {', '.join(on_host)} as accelerated on Warboy; the compiler may run "
                "those nodes on the host's CPU, which is slow"
            )
        if choice.added_nodes:
            warnings.append(
                f"equalization added {choice.added_nodes} depthwise 1x1 Conv nodes, which take time on "
                "the NPU; to do without them, set quantization.equalization to Weights"
            )
        recipe = {
            "quantization": choice.recipe.remedies(),
            "calibration": config.calibration.model_dump(
                exclude={"calibrator", "samples"}, exclude_none=True
            ),
            "warboy": options.model_dump(by_alias=True, exclude_none=True)
            | {"calibrator": config.calibration.calibrator},
        }
        quantized = Quantized(
            name=choice.recipe.name,
            recipe=recipe,
            execution=Execution(fixed_batch_size=options.batch_size),
            search=search,
            warnings=tuple(warnings),
            operators=operators,
            processing_elements=options.processing_elements,
        )
        return with_tail(quantized, model, tail) if tail else quantized

    def blame(
        self, context: Context, prepared: Prepared, calibrated: Path, output: Path, rows: Sequence[Sample]
    ) -> list[LayerSensitivity]:
        ranges = read_config(output).quantization.ranges
        task = optimized_task(context.spec, prepared, context.scratch)
        save = partial(Calibrated(calibrated).write_whole, file=context.scratch / "probe.onnx")
        return blame(onnx.load(str(output / COMPILER_INPUT)), ranges, task, rows, save)

    def compile(self, context: Context, output: Path) -> None:
        if not context.simulate:
            compile_model(output, context.scratch)


def _write_simulation(
    spec: BuildSpec, prepared: Prepared, tail: onnx.ModelProto | None, choice: Choice, output: Path
) -> FuriosaConfig:
    options, model = spec.warboy, choice.model
    if options.batch_size > 1:
        model, tail = optimized_model(spec, prepared, options.batch_size)
        choice.give_weights_to(model, options.batch_size)
    inputs = [value.name for value in pure_inputs(model.graph)]
    settings = TaskSettings.load(prepared.task_folder)
    takes_pixels = options.uint8_input and settings.image is not None
    if takes_pixels:
        emit_pixels(settings, output / TASK_FOLDER, "uint8")
    simulation = simulate(model, choice.ranges, inputs if takes_pixels else ())
    whole, head = joined(simulation, tail), None
    (output / MODEL).write_bytes(whole.SerializeToString())
    if tail:
        (output / TAIL).write_bytes(tail.SerializeToString())
        device = simulation.graph
        head = Head(inputs=list(map(spec_of, device.input)), outputs=list(map(spec_of, device.output)))

    converted = inputs if options.uint8_input and not takes_pixels else []
    converted = [*converted, *options.as_pixels(value.name for value in simulation.graph.output)]
    return FuriosaConfig(
        calibration=CalibrationSettings(
            calibrator=calibrator_of(spec),
            method=choice.recipe.method,
            symmetric=choice.recipe.symmetric,
            percentile=choice.recipe.percentile,
            samples=len(prepared.calibration()),
        ),
        quantization=QuantizationSettings(
            uint8_input=options.uint8_input,
            uint8_pixel_outputs=options.uint8_pixel_outputs,
            ranges=choice.ranges,
        ),
        compiler=CompilerSettings(
            target_npu="warboy-2pe" if options.processing_elements == 2 else "warboy",
            batch_size=options.batch_size,
        ),
        inputs=[spec_of(value) for value in whole.graph.input],
        outputs=[spec_of(value) for value in whole.graph.output],
        head=head,
        device_grids={name: Grid.over(choice.ranges[name]) for name in converted},
    )


TARGET = WarboyTarget()
