"""A few samples and their outputs, recorded at build time and replayed on each pod's own device."""

import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import SELF_CHECK_FOLDER
from quantfleet_runtime.core.samples import Sample, SampleFile, write_samples
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks.base import Answer, Task

Run = Callable[[Tensors], Tensors]

_COUNT = 4
_STEADY = 0.02
"""A distance from the float model's answer that leaves most of the default tolerance to the device."""

_INPUTS = "inputs.samples"
_OUTPUTS = "outputs.samples"


def choose(task: Task, reference: Sequence[Answer], answers: Sequence[Answer]) -> list[int]:
    """Rows that quantization barely moved, so that a healthy device repeats them, and with answers far
    apart, so that a device that always says the same cannot."""
    moved = [task.distance(a, b) for a, b in zip(reference, answers, strict=True)]
    ranked = sorted(range(len(moved)), key=moved.__getitem__)
    limit = max(_STEADY, moved[ranked[len(ranked) // 2]])
    chosen = [ranked[0]]
    apart = {row: 1.0 for row in ranked[1:] if moved[row] <= limit}
    while apart and len(chosen) < _COUNT:
        for row in apart:
            apart[row] = min(apart[row], task.distance(answers[chosen[-1]], answers[row]))
        # Of rows about as far apart, `max` takes the first, which is the steadiest.
        chosen.append(max(apart, key=lambda row: round(apart[row], 1)))
        del apart[chosen[-1]]
    return chosen


def record(artifact: Path, task: Task, run: Run, samples: Sequence[Sample]) -> None:
    """Keeps the raw inputs, so that the check covers preprocessing, but neither labels nor file names."""
    folder = artifact / SELF_CHECK_FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    requests = [task.requests(sample.inputs)[0] for sample in samples]
    write_samples(folder / _INPUTS, map(Sample, requests))
    write_samples(folder / _OUTPUTS, (Sample(run(task.encode(inputs).tensors)) for inputs in requests))


def recorded_samples(artifact: Path) -> list[Sample]:
    return _read(artifact, _INPUTS)


def verify(artifact: Path, task: Task, run: Run, tolerance: float) -> None:
    """`run` gets one sample's tensors at a time."""
    samples, expected = _read(artifact, _INPUTS), _read(artifact, _OUTPUTS)
    if not samples or len(samples) != len(expected):
        raise Failure(Cause.SELF_CHECK_FAILED, "the artifact's self-check is incomplete; build it again")
    for number, (sample, recorded) in enumerate(zip(samples, expected, strict=True), start=1):
        which = f"self-check sample {number} of {len(samples)}"
        try:
            encoded = task.encode(sample.inputs)
            reference = task.decode(encoded, {name: np.asarray(t) for name, t in recorded.inputs.items()})
            distance = task.distance(reference, task.decode(encoded, run(encoded.tensors)))
        except Exception as error:  # Engines' errors share no narrower base.
            if isinstance(error, Failure) and error.cause is Cause.DEVICE_UNAVAILABLE:
                raise
            raise Failure(Cause.SELF_CHECK_FAILED, f"{which} could not be answered: {error}") from error
        if not distance <= tolerance:  # NaN fails, too.
            raise Failure(
                Cause.SELF_CHECK_FAILED,
                f"{which} is {distance:.3f} away from the answer recorded at build time, and "
                f"serving.selfCheck.tolerance is {tolerance:g}: this device does not compute what the gate "
                "scored. Check the node, or raise the tolerance if the difference is acceptable",
            )


def _read(artifact: Path, name: str) -> list[Sample]:
    try:
        return list(SampleFile(artifact / SELF_CHECK_FOLDER / name))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise Failure(
            Cause.SELF_CHECK_FAILED,
            f"the artifact has no readable {SELF_CHECK_FOLDER}/{name}; build it again",
        ) from error
