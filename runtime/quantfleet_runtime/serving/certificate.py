"""The server's certificate and key, which follow their Secret. A pair is tried before it is used."""

import asyncio
import contextlib
import logging
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import TLS_FOLDER, TLS_KEYS

TLS_FOLDER_VARIABLE = "QUANTFLEET_TLS_FOLDER"
FOR_REST, FOR_GRPC = "http/1.1", "h2"

_log = logging.getLogger(__name__)

_REREAD_SECONDS = 1.0
_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True)
class Pair:
    chain: bytes
    key: bytes = field(repr=False)
    contexts: dict[str, ssl.SSLContext]
    """By the protocol that each offers."""
    expires: float


class Certificate:
    def __init__(self) -> None:
        self._folder = Path(os.environ.get(TLS_FOLDER_VARIABLE, TLS_FOLDER))
        self._files = [self._folder / key for key in TLS_KEYS]
        self._complaint = ""
        try:
            self.pair = self._load()
        except (OSError, ValueError) as error:
            raise Failure(
                Cause.INVALID_SPEC,
                f"serving.server.tls: {self._problem(error)}; give the Secret a current server certificate "
                "and its unencrypted key, in PEM, as `kubectl create secret tls` does (outside a cluster, "
                f"set {TLS_FOLDER_VARIABLE} to a folder with tls.crt and tls.key)",
            ) from error

    def context(self, protocol: str) -> ssl.SSLContext:
        """For a listener. Each handshake takes the newest pair, whether or not its caller names a host."""

        def choose(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self.pair.contexts[protocol]

        context = _server_context(protocol)
        context.sni_callback = choose
        return context

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_REREAD_SECONDS)
            self.refresh()

    def refresh(self) -> None:
        try:
            if self._read() != [self.pair.chain, self.pair.key]:
                self.pair = self._load()
                _log.info("Serving a new certificate")
            self._complaint = ""
        except (OSError, ValueError) as error:
            if (problem := self._problem(error)) != self._complaint:
                _log.warning("The last certificate stays in use: %s", problem)
            self._complaint = problem

    def _read(self) -> list[bytes]:
        return [file.read_bytes() for file in self._files]

    def _load(self) -> Pair:
        chain, key = self._read()
        leaf = _PEM_CERTIFICATE.search(chain)
        if not leaf:
            raise ValueError("tls.crt holds no whole certificate")
        contexts = {protocol: _server_context(protocol) for protocol in (FOR_REST, FOR_GRPC)}
        for context in contexts.values():
            context.load_cert_chain(self._files[0], self._files[1], _refuse_password)
        # ssl takes only paths, and both protocols must get the same pair.
        if self._read() != [chain, key]:
            raise ValueError("they changed while they were read")
        return Pair(chain, key, contexts, _shake_hands(contexts[FOR_REST], leaf[0].decode()))

    def _problem(self, error: Exception) -> str:
        reason = str(error)
        if isinstance(error, ssl.SSLCertVerificationError):
            reason = error.verify_message
        elif isinstance(error, ssl.SSLError):
            reason = (error.reason or "one of them is not whole PEM").lower().replace("_", " ")
        return f"tls.crt and tls.key in {self._folder} cannot be used ({reason})"


def _server_context(protocol: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols([protocol])
    return context


def _refuse_password() -> bytes:
    """Or OpenSSL would ask for one on the terminal."""
    raise ValueError("the key is encrypted")


def _shake_hands(context: ssl.SSLContext, leaf: str) -> float:
    """In memory, as a caller that trusts this certificate, and so checks its dates. Gives its expiry."""
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    trusting.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    trusting.load_verify_locations(cadata=leaf)
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller, server = trusting.wrap_bio(back, there), context.wrap_bio(there, back, server_side=True)
    for side in (caller, server) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return ssl.cert_time_to_seconds(str((caller.getpeercert() or {})["notAfter"]))
