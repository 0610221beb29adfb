"""The cluster's addresses, and the way in from the host."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

GATEWAY = "10.77.0.1"
"""The API server and DNS. Pods reach any server that listens on this address."""
SERVICES = "10.79.0.0/16"
API_SERVICE = "10.79.0.1"
PODS = "10.78.0.0/16"

_CLONE_NEWNET = 0x40000000


def node_address(number: int) -> str:
    return f"10.77.0.{10 + number}"


def pod_subnet(number: int) -> str:
    return f"10.78.{number}.0/24"


@contextmanager
def network_of(namespace: Path) -> Iterator[None]:
    """Moves this thread to another network. Sockets, threads and children made there stay there."""
    with Path("/proc/thread-self/ns/net").open() as home, namespace.open() as away:
        _enter(away.fileno())
        try:
            yield
        finally:
            _enter(home.fileno())


def _enter(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
