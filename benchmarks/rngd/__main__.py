"""python -m benchmarks.rngd [--quick]. On random weights: memory depends on the shapes alone."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.quantization.builds import table
from quantfleet_runtime.targets.rngd.checkpoint import CONFIG, Checkpoint, shard_name, write_shard
from quantfleet_runtime.targets.rngd.config import patched_config

_MOST_SHARDS = 1.5
_LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "num_hidden_layers": 2,
    "eos_token_id": 1,
}
_NARROWER = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4}


def _write_model(folder: Path, config: dict[str, Any]) -> Checkpoint:
    """The embeddings and the head each fill a shard: the worst case, since neither shrinks."""
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(config))
    first, *layers, last = Checkpoint(folder).shapes.items()
    for number, shapes in enumerate(([first], layers, [last]), 1):
        tensors = {
            name: torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03) for name, shape in shapes
        }
        write_shard(tensors, folder / shard_name(number, 3))
    return Checkpoint(folder)


def _run(step: str, folder: Path) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.rngd.one_run", step, str(folder)]
    figures: list[float] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a quarter of the width of Llama 3.1 8B")
    config = _LLAMA_8B | (_NARROWER if parser.parse_args().quick else {})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = _write_model(folder / "float", config)
        largest = max(shard.stat().st_size for shard in model.shards) / 1e6
        print(
            f"{config['num_hidden_layers']} layers of width {config['hidden_size']}: "
            f"{model.size_bytes / 1e6:.0f} MB, and {largest:.0f} MB in the largest shard\n"
        )
        runs = {}
        for step, label in (
            ("peer", "Quantize: compressed-tensors on a loaded shard"),
            ("block", "Quantize: QuantFleet, Qwen3's format"),
            ("static", "Quantize: QuantFleet, Mistral NeMo's format"),
            ("channel", "Quantize: QuantFleet, Llama's format"),
        ):
            shutil.rmtree(folder / "fp8", ignore_errors=True)
            runs[label] = _run(step, folder)
        worst = max(above for _, above, _ in list(runs.values())[1:]) / largest
        (folder / "fp8" / CONFIG).write_text(json.dumps(patched_config(config)))
        runs["Gate: the float model, 1,024 tokens"] = _run("reference", folder)
        runs["Gate: the simulation and the comparison"] = _run("score", folder)
    rows = [
        [label, f"{base:.0f}", f"{above:.0f}", f"{above / largest:.2f}", f"{seconds:.1f}"]
        for label, (base, above, seconds) in runs.items()
    ]
    print(table(("Step", "Interpreter, MB", "Peak above it, MB", "In largest shards", "CPU-seconds"), rows))
    if worst > _MOST_SHARDS:
        raise SystemExit(f"quantizing took {worst:.2f} times the largest shard, and may take {_MOST_SHARDS}")


if __name__ == "__main__":
    main()
