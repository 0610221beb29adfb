import pytest

from quantfleet_api.spec.rngd import Rngd
from quantfleet_runtime.targets.rngd.preflight import preflight
from tests.rngd.kernels.mirror import mirror  # noqa: F401
from tests.sources.conftest import serve  # noqa: F401
from tests.support.fxb import StandIn, real_fxb


@pytest.fixture
def plan_for(tmp_path):
    def plan(config, simulate=False, **options):
        return preflight(config, Rngd.model_validate(options), simulate, tmp_path)

    return plan


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    fxb = StandIn(tmp_path / "tools")
    monkeypatch.setenv("QUANTFLEET_FXB", str(fxb.path))
    return fxb


@pytest.fixture
def no_fxb(monkeypatch):
    monkeypatch.delenv("QUANTFLEET_FXB", raising=False)
    monkeypatch.setenv("PATH", "/nowhere")


@pytest.fixture
def fxb(monkeypatch):
    path = real_fxb()
    monkeypatch.setenv("QUANTFLEET_FXB", str(path))
    return path
