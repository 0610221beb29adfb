import itertools
from contextlib import ExitStack

import pytest

from quantfleet_runtime.store import open_store, retries
from tests.support.folders import write
from tests.support.registry import docker_config, running_registry
from tests.support.registry_quirks import with_quirks

_NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def real_registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as host:
        yield host


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the client would have slept."""
    slept = []
    monkeypatch.setattr(retries, "sleep", slept.append)
    return slept


@pytest.fixture
def hosted(real_registry, pauses, tmp_path, monkeypatch):
    """Makes a registry with quirks. It has a new `repository`, a `secret` for it, and a `store` on both."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as stack:

        def start(*quirks, tls=None):
            front = stack.enter_context(with_quirks(real_registry, *quirks, tls=tls))
            front.name = f"team-{next(_NUMBERS)}"
            front.repository = f"{front.url}/{front.name}"
            login = {".dockerconfigjson": docker_config(front.host).encode()}
            front.secret = write(tmp_path / front.name, login)
            front.store = open_store(front.repository, front.secret)
            return front

        yield start
