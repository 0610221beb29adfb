"""Runs a float model that has a switch on each layer, so that any one of them can be quantized alone."""

from pathlib import Path

from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.tensors import Tensors


class Probe(OnnxEngine):
    def __init__(self, model: Path, threads: int | None = None) -> None:
        super().__init__(model, {"session.disable_quant_qdq": "1"}, threads)
        self.switched: Tensors = {}
        """The switches and the rounded weights that replace the graph's own."""

    def run(self, inputs: Tensors) -> Tensors:
        return super().run(inputs | self.switched)
