"""The API server's JSON. Fields that are not named here, such as the large managedFields, are skipped."""

from typing import Any, TypedDict, cast

import msgspec

from quantfleet_operator.serving.contract import KubeObject

DEEPEST_NESTING = 10_000
"""What the API server admits. A page that holds one such object must still be read, for the others."""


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


class _Position(msgspec.Struct):
    version: str = msgspec.field(name="resourceVersion")
    rest: str = msgspec.field(name="continue", default="")


class Page(msgspec.Struct):
    metadata: _Position
    items: list[msgspec.Raw] | None = None
    """Decoded one at a time, because a page of dicts would be the peak of memory."""


class _Change(msgspec.Struct):
    type: str
    object: _Object


_object = msgspec.json.Decoder(_Object).decode
_change = msgspec.json.Decoder(_Change).decode
read_page = msgspec.json.Decoder(Page).decode


def read_object(data: bytes | msgspec.Raw) -> KubeObject:
    return cast(KubeObject, _object(data))


def read_change(line: bytes) -> tuple[str, KubeObject]:
    change = _change(line)
    return change.type, cast(KubeObject, change.object)
