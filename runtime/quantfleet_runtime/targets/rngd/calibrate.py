"""A language model's calibrate stage: static activation scales, or nothing for the other formats."""

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import CHECKPOINT_FOLDER
from quantfleet_runtime.targets.rngd.prepared import CALIBRATION, Prepared
from quantfleet_runtime.targets.run import Run


def calibrate(run: Run) -> str:
    prepared, output = Prepared(run), run.new_folder("output")
    if not prepared.facts.plan.calibrates:
        return run.cache("calibrate", {}, output, lambda: None)

    def measure() -> None:
        # Here, so that a Job with nothing to measure does not wait for torch.
        from quantfleet_runtime.targets.rngd.checkpoint import Checkpoint, shard_name, write_shard
        from quantfleet_runtime.targets.rngd.sequences import read_passages
        from quantfleet_runtime.targets.rngd.streaming import input_scales

        checkpoint = Checkpoint(prepared.checkpoint())
        scales = input_scales(checkpoint, read_passages(prepared.pull(CALIBRATION)))
        if broken := [name for name, scale in scales.items() if not scale.isfinite()]:
            message = (
                f"{broken[0]}: the model computes NaN or infinity on calibration.data; check its weights"
            )
            raise Failure(Cause.CALIBRATION_FAILED, message)
        last = len(checkpoint.shards) + 1
        write_shard(scales, output / shard_name(last, last))

    return run.cache("calibrate", prepared.digests(CHECKPOINT_FOLDER, CALIBRATION), output, measure)
