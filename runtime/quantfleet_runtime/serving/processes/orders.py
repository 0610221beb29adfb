"""What the owner tells a front: first how to prepare, and then where to listen."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from quantfleet_runtime.core.artifact import ArtifactInfo
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.serving.settings import Settings


@dataclass(frozen=True)
class ModelFacts:
    """What a front cannot learn without the engine."""

    artifact: Path
    info: ArtifactInfo
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    platform: str
    workers: int
    has_batch_axis: bool
    independent_rows: bool


@dataclass(frozen=True)
class Prepare:
    settings: Settings
    model: ModelFacts
    json_logs: bool
    processes: int
    place: int
    board: int
    links: Sequence[int]
    """Like `board`, inherited file descriptors: one for questions, then one for each worker's runs."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    grpc_port: int | None
    secure: bool


@dataclass(frozen=True)
class Listen:
    addresses: Sequence[Address]
    memory_limit: int | None
    idle_bytes: int
    """Of all the processes, at the start. A front that replaces another would measure a busy server."""
