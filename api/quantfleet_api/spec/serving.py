"""Where the model runs, and how a new revision replaces the old one."""

from pydantic import Field

from quantfleet_api.schema import STORED_DEFAULT
from quantfleet_api.spec.pods import PodOptions
from quantfleet_api.spec.server import SelfCheck, Server


class Serving(PodOptions):
    replicas: int = Field(default=1, ge=0, le=10_000, json_schema_extra=STORED_DEFAULT)
    """How many pods serve the model."""
    self_check: SelfCheck = SelfCheck()
    """What a new pod must reproduce on its own device before it takes traffic."""
    server: Server = Server()
    """The server's batching, limits and authentication."""
