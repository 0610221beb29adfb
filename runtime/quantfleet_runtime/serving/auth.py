"""The optional bearer token."""

import contextlib
import hmac
import os
import time
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import TOKEN_FILE
from quantfleet_runtime.serving.errors import RequestError, Status

TOKEN_FILE_VARIABLE = "QUANTFLEET_TOKEN_FILE"

_REREAD_SECONDS = 1.0


class BearerToken:
    """Follows its file, so that a rotated Secret needs no restart."""

    def __init__(self) -> None:
        self._file = Path(os.environ.get(TOKEN_FILE_VARIABLE, TOKEN_FILE))
        self._token = b""
        self._read()
        if not self._token:
            raise Failure(
                Cause.INVALID_SPEC,
                f"serving.server.tokenSecretRef: {self._file} is missing or empty; give the Secret a key "
                f"named token (outside a cluster, set {TOKEN_FILE_VARIABLE} to a file that holds it)",
            )

    def require(self, authorization: bytes) -> None:
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read()
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
            raise RequestError(
                Status.UNAUTHENTICATED, "send this model's token as Authorization: Bearer TOKEN"
            )

    def _read(self) -> None:
        self._read_at = time.monotonic()
        # A file that vanishes or is emptied must not open the server: the last token stays in force.
        with contextlib.suppress(OSError):
            self._token = self._file.read_bytes().strip() or self._token
