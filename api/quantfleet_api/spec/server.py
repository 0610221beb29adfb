"""Options of the server inside each serving pod."""

from pydantic import Field

from quantfleet_api.schema import Section
from quantfleet_api.spec.data import SecretRef


class SelfCheck(Section):
    tolerance: float = Field(default=0.1, ge=0, lt=1)
    """How far each answer may be from the one recorded at build time, from 0 (equal) to 1 (unrelated)."""


class Server(Section):
    token_secret_ref: SecretRef | None = None
    """A Secret whose `token` key callers must send as a bearer token."""
