"""One step in a process of its own. Prints the interpreter's MB, the peak above them, and CPU-seconds."""

import json
import re
import sys
import time
from pathlib import Path

from safetensors.torch import load_file, save_file

from quantfleet_runtime.targets.rngd.checkpoint import Checkpoint
from quantfleet_runtime.targets.rngd.convert import convert, quantize_weight, weight_scale
from quantfleet_runtime.targets.rngd.scoring import record_reference, score
from quantfleet_runtime.targets.rngd.sequences import Passage

_TEXT = [Passage(tokens=list(range(0, 1025 * 125, 125)), scored=list(range(1024)))]


def _megabytes(figure: str) -> float:
    """Resident memory, mapped files included."""
    return int(re.findall(rf"{figure}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _whole_shards(model: Checkpoint, output: Path) -> None:
    """The usual script: load a shard, quantize each tensor whole, save it."""
    output.mkdir()
    for shard in model.shards:
        tensors = load_file(shard)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[f"{name}_scale"] = weight_scale("channel", tensors[name])
            tensors[name] = quantize_weight("channel", tensors[name], tensors[f"{name}_scale"])
        save_file(tensors, output / shard.name)


def main(step: str, folder: Path) -> None:
    model, output = Checkpoint(folder / "float"), folder / "fp8"
    model.skeleton()  # Imports transformers' model, which is part of the interpreter.
    steps = {
        "peer": lambda: _whole_shards(model, output),
        "block": lambda: convert(model, "block", output),
        "channel": lambda: convert(model, "channel", output),
        "static": lambda: convert(model, "static", output),
        "reference": lambda: record_reference(model, "float", _TEXT, folder / "reference"),
        "score": lambda: score(Checkpoint(output), folder / "reference", _TEXT, folder / "scores"),
    }
    base, start = _megabytes("VmRSS"), time.process_time()
    steps[step]()
    print(json.dumps([base, _megabytes("VmHWM") - base, time.process_time() - start]))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
