"""One stage's request, its store and its scratch folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from quantfleet_api.jobs import JobRequest, Stage
from quantfleet_api.schema import LOCAL, Section
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.store.cache import StoreCache
from quantfleet_runtime.targets.context import Context

S = TypeVar("S", bound=Section)


@dataclass
class Run:
    request: JobRequest
    cache: StoreCache
    access: Access
    folder: Path

    def spec(self, kind: type[S]) -> S:
        # Whether a local path may be read is for `Access` to say.
        return kind.model_validate(self.request.spec, context=LOCAL)

    def new_folder(self, name: str) -> Path:
        (self.folder / name).mkdir()
        return self.folder / name

    def pull(self, stage: Stage) -> Path:
        self.cache.store.pull(self.request.inputs[stage], self.folder / stage)
        return self.folder / stage

    @cached_property
    def context(self) -> Context:
        scratch = self.new_folder("scratch")
        return Context(self.spec(BuildSpec), self.request.simulate, scratch, self.access, self.cache)
