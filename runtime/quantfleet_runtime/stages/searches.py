"""Keeps what a search for a recipe found, so that a change of the baseline repeats only the gate."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter

from quantfleet_runtime.quantization.outcome import Quantized
from quantfleet_runtime.store.cache import cache_tag
from quantfleet_runtime.targets.run import Run

_RESULT, _FILES = "search.json", "files"


class KeptSearch:
    """The entry has no artifact.json, so no server takes it for a model."""

    def __init__(self, run: Run) -> None:
        request = run.request
        gate = {name: value for name, value in request.spec.get("gate", {}).items() if name != "baseline"}
        inputs = {"spec": {**request.spec, "gate": gate}, "simulate": request.simulate, "of": request.inputs}
        self._cache, self._tag, self._folder = run.cache, cache_tag("search", inputs), run.folder / "search"
        self._searched = False

    def __call__(self, output: Path, search: Callable[[], Quantized]) -> Quantized:
        results = TypeAdapter(Quantized)
        if self._cache.restore(self._tag, self._folder):
            shutil.rmtree(output)
            (self._folder / _FILES).rename(output)
            return results.validate_json((self._folder / _RESULT).read_bytes())
        found = search()
        shutil.copytree(output, self._folder / _FILES, copy_function=os.link)
        (self._folder / _RESULT).write_bytes(results.dump_json(found))
        self._searched = True
        return found

    def keep(self) -> None:
        if self._searched:
            self._cache.save(self._tag, self._folder)
