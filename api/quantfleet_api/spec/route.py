"""How a model attaches to a Gateway."""

from typing import Annotated

from pydantic import Field

from quantfleet_api.schema import Section
from quantfleet_api.spec.data import ObjectName

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
Hostname = Annotated[str, Field(max_length=253, pattern=rf"^(\*\.)?{_LABEL}(\.{_LABEL})*$")]


class ParentRef(Section):
    name: ObjectName
    """The Gateway's name."""
    namespace: str | None = Field(default=None, max_length=63, pattern=f"^{_LABEL}$")
    """Its namespace, if not the resource's. Its listener must then allow routes from here."""
    section_name: ObjectName | None = None
    """One of its listeners. By default all that allow the route."""


class Route(Section):
    parent_refs: list[ParentRef] = Field(min_length=1, max_length=32)
    """The Gateways to attach to."""
    hostnames: list[Hostname] = Field(default_factory=list, max_length=16)
    """The names that callers use. By default all that the listener takes."""
    grpc_hostnames: list[Hostname] | None = Field(default=None, min_length=1, max_length=16)
    """Other names for gRPC, for a Gateway that refuses both kinds of route on one name."""
