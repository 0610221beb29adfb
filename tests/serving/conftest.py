from contextlib import ExitStack

import pytest

from tests.serving import artifacts
from tests.serving.running import running


@pytest.fixture
def start(tmp_path_factory):
    """Starts a server for one test, which may break it."""
    with ExitStack() as servers:
        yield lambda artifact, **settings: servers.enter_context(
            running(artifact, tmp_path_factory.mktemp("controls"), **settings)
        )


@pytest.fixture(scope="session")
def words_artifact(tmp_path_factory):
    return artifacts.words(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="session")
def words(words_artifact, tmp_path_factory):
    settings = {"workers": 1, "maxBatchSize": 4, "maxRequestBytes": 1 << 21}
    with running(words_artifact, tmp_path_factory.mktemp("controls"), **settings) as server:
        yield server


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A simulated Warboy, compiled for batches of four."""
    artifact = artifacts.colours(tmp_path_factory.mktemp("colours"), target="Warboy", fixed_batch_size=4)
    with running(artifact, tmp_path_factory.mktemp("controls"), simulate=True, workers=1) as server:
        yield server


@pytest.fixture(scope="session")
def echo(tmp_path_factory):
    with running(
        artifacts.echo(tmp_path_factory.mktemp("echo")), tmp_path_factory.mktemp("controls")
    ) as server:
        yield server
