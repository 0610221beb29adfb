"""A Secret's `ca.crt`, for clients that take their certificate authorities from the environment."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.sources.base import Request

_VARIABLES = ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")


@contextmanager
def private_ca(request: Request) -> Iterator[None]:
    """Adds to what is trusted already. The environment is the process's, so read one source at a time."""
    authority = request.secret("ca.crt")
    if authority is None:
        yield
        return
    import requests  # Local sources start faster without it.

    before = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    trusted = [path for path in before.values() if path] or [requests.utils.DEFAULT_CA_BUNDLE_PATH]
    bundle = request.new_folder() / "ca.crt"
    bundle.write_bytes(authority.encode())
    try:
        ssl.create_default_context(cafile=bundle)
    except ssl.SSLError:
        message = f"the CA for {request.uri} is not a PEM certificate; {request.where_to_set('ca.crt')}"
        raise request.failure(Cause.SOURCE_DENIED, message) from None
    bundle.write_bytes(b"\n".join([*(Path(path).read_bytes() for path in trusted), authority.encode(), b""]))
    os.environ.update(dict.fromkeys(_VARIABLES, str(bundle)))
    try:
        yield
    finally:
        for name in _VARIABLES:
            del os.environ[name]
        os.environ.update(before)


def untrusted(request: Request) -> Failure:
    fix = request.where_to_set("ca.crt" if request.access.mounts else "SSL_CERT_FILE")
    return request.failure(Cause.SOURCE_DENIED, f"the certificate of {request.uri} is not trusted; {fix}")
