"""What a server is told, by a pod's environment or by the command line."""

from dataclasses import dataclass

from quantfleet_api.spec.server import SelfCheck, Server


@dataclass(frozen=True)
class Settings:
    name: str
    revision: str
    simulate: bool
    self_check: SelfCheck
    options: Server
    devices: int = 1
