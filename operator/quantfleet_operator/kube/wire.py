"""The API server's JSON. Fields that are not named here, such as the large managedFields, are skipped."""

from typing import Any, Generic, TypedDict, TypeVar, cast

import msgspec

from quantfleet_operator.kube.kinds import JOB, NODE, POD, Kind
from quantfleet_operator.kube.objects import KubeObject

DEEPEST_NESTING = 10_000
"""What the API server admits. A page that holds one such object must still be read, for the others."""

_T = TypeVar("_T")


class _Metadata(TypedDict, total=False):
    name: str
    namespace: str
    uid: str
    resourceVersion: str
    generation: int
    creationTimestamp: str | None
    deletionTimestamp: str
    labels: Any
    annotations: Any
    ownerReferences: Any


class _Object(TypedDict, total=False):
    metadata: _Metadata
    spec: Any
    status: Any
    data: Any
    # Of an Event, and of the Status that ends a watch.
    reason: Any
    message: Any
    code: Any


class _Job(TypedDict, total=False):
    metadata: _Metadata
    status: Any


class _Container(TypedDict, total=False):
    name: str
    image: str
    resources: Any


class _PodSpec(TypedDict, total=False):
    nodeName: str
    affinity: Any
    containers: list[_Container]


class _Pod(TypedDict, total=False):
    metadata: _Metadata
    spec: _PodSpec
    status: Any


class _NodeStatus(TypedDict, total=False):
    allocatable: Any


class _Node(TypedDict, total=False):
    metadata: _Metadata
    spec: Any
    status: _NodeStatus


class _Position(msgspec.Struct):
    version: str = msgspec.field(name="resourceVersion")
    rest: str = msgspec.field(name="continue", default="")


class Page(msgspec.Struct):
    metadata: _Position
    items: list[msgspec.Raw] | None = None
    """Decoded one at a time, because a page of dicts would be the peak of memory."""


class Identity(msgspec.Struct):
    namespace: str = ""
    name: str = ""
    uid: str = ""
    version: str = msgspec.field(name="resourceVersion", default="")


class _Identified(msgspec.Struct):
    metadata: Identity


class _Line(msgspec.Struct, Generic[_T]):
    type: str
    object: _T


_SHAPES: dict[Kind | None, Any] = {JOB: _Job, POD: _Pod, NODE: _Node, None: _Object}
_objects = {kind: msgspec.json.Decoder(shape) for kind, shape in _SHAPES.items()}
_lines = {kind: msgspec.json.Decoder(_Line[shape]) for kind, shape in _SHAPES.items()}  # type: ignore[valid-type]
_skim = msgspec.json.Decoder(_Line[_Identified]).decode
read_page = msgspec.json.Decoder(Page).decode


def read_object(data: bytes | msgspec.Raw, kind: Kind | None = None) -> KubeObject:
    return cast(KubeObject, _objects.get(kind, _objects[None]).decode(data))


class Change:
    """A line of a watch. Most are our own writes or are overtaken at once, and are never read in full."""

    __slots__ = ("_line", "identity", "type")

    def __init__(self, line: bytes) -> None:
        skimmed = _skim(line)
        self._line, self.type, self.identity = line, skimmed.type, skimmed.object.metadata

    def read(self, kind: Kind | None = None) -> KubeObject:
        return cast(KubeObject, _lines.get(kind, _lines[None]).decode(self._line).object)
