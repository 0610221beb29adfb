"""No NPU takes part: plain files stand in for the driver's."""

import os
import tempfile
from pathlib import Path

import pytest

from quantfleet_runtime.targets.warboy import devices


@pytest.mark.parametrize(
    ("variables", "elements", "expected"),
    [
        ({}, None, "warboy(2)*4"),
        ({}, 1, "warboy(1)*4"),
        ({"NPU_DEVNAME": "npu3pe0-1"}, 2, "npu3pe0-1"),
        ({"NPU_DEVNAME": "npu3pe0-1,npu10pe0-1"}, 1, "npu3pe0,npu3pe1,npu10pe0,npu10pe1"),
        ({"NPU_DEVNAME": "npu3pe1"}, 1, "npu3pe1"),
        ({"NPU_DEVNAME": "npu3pe0-1", "FURIOSA_DEVICES": "npu:0:0-1"}, 1, "npu:0:0,npu:0:1"),
    ],
)
def test_a_model_is_loaded_on_every_element_that_it_was_given(monkeypatch, variables, elements, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert devices.device_specification(elements, 4) == expected


@pytest.fixture
def as_nobody():
    """Root may open any file. `os.access` goes by the real ID, and the effective one lets root come back."""
    if os.getuid():
        yield
        return
    os.setresuid(65532, 0, 0)
    yield
    os.setresuid(0, 0, 0)


def test_a_device_that_may_not_be_opened_is_named_with_its_group(monkeypatch, as_nobody):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        monkeypatch.setattr(devices, "DEVICE_FILES", folder)
        (file := folder / "npu0pe0-1").touch()
        file.chmod(0o666)
        assert "groupId" not in devices.what_to_check()
        file.chmod(0o444)
        assert f"may not open {file}" in devices.what_to_check()
        assert f"serving.deviceGroupId, to {file.stat().st_gid}" in devices.what_to_check()
