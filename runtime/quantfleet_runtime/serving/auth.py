"""The optional bearer tokens."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import TOKEN_FILE, TOKEN_KEY
from quantfleet_runtime.serving.errors import RequestError, Status

TOKEN_FILE_VARIABLE = "QUANTFLEET_TOKEN_FILE"

_REREAD_SECONDS = 1.0


class BearerToken:
    """Follows a file, or a folder with a file for each caller, so that a rotated Secret needs no restart."""

    def __init__(self) -> None:
        self._path = Path(os.environ.get(TOKEN_FILE_VARIABLE, TOKEN_FILE))
        self._tokens: dict[str, bytes] = {}
        self._read()
        if not self._callers:
            key = "for each caller" if self._path.is_dir() else f"named {TOKEN_KEY}"
            raise Failure(
                Cause.INVALID_SPEC,
                f"serving.server.tokenSecretRef: {self._path} is missing or empty; give the Secret a key "
                f"{key} (outside a cluster, set {TOKEN_FILE_VARIABLE} to a file that holds the token, or "
                "to a folder of such files)",
            )

    def caller(self, authorization: bytes) -> str | None:
        """The key that holds the token which was sent."""
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read()
        scheme, _, token = authorization.partition(b" ")
        return self._callers.get(_digest(token.strip())) if scheme.lower() == b"bearer" else None

    def require(self, authorization: bytes) -> None:
        if self.caller(authorization) is None:
            raise RequestError(
                Status.UNAUTHENTICATED, "send this model's token as Authorization: Bearer TOKEN"
            )

    def _read(self) -> None:
        self._read_at = time.monotonic()
        # What vanishes must not open the server: the last tokens stay in force.
        with contextlib.suppress(OSError):
            if self._path.is_dir():
                self._tokens = self._read_folder()
            elif token := self._path.read_bytes().strip():
                self._tokens = {TOKEN_KEY: token}
        self._callers = {_digest(token): name for name, token in self._tokens.items() if token}

    def _read_folder(self) -> dict[str, bytes]:
        tokens = {}
        for file in sorted(file for file in self._path.iterdir() if not file.name.startswith(".")):
            try:
                tokens[file.name] = file.read_bytes().strip()
            except OSError:  # The kubelet is part-way through an update.
                tokens[file.name] = self._tokens.get(file.name, b"")
        return tokens


def _digest(token: bytes) -> bytes:
    """How long a look-up by digest takes says nothing of any token."""
    return hashlib.sha256(token).digest()
