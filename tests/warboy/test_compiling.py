"""furiosa-compiler is private, so a shell script stands in for it: these tests show only how it is called."""

from pathlib import Path

import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import read_info, require_servable
from quantfleet_runtime.store.cache import cache_tag

MIN_MAX = {"method": "MinMax"}


def stand_in_compiler(folder, script):
    (folder / "furiosa-compiler").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "furiosa-compiler").chmod(0o755)
    return folder


def test_a_missing_compiler_stops_the_build_before_calibration_and_says_how_to_get_it(sdk, colours):
    with pytest.raises(Failure, match=r"apt package furiosa-compiler.*--simulate-npus") as caught:
        sdk.build(colours, simulate=False)
    assert caught.value.cause is Cause.TOOL_MISSING
    assert not (sdk.last / "calibrated").exists()


@pytest.mark.parametrize(("elements", "npu"), [(1, "warboy"), (2, "warboy-2pe")])
def test_the_compiler_gets_the_vendors_graph_and_the_options(sdk, colours, tmp_path, elements, npu):
    path = stand_in_compiler(tmp_path, 'test -s "$1" && printf "%s\\n" "$@" > "$3"')
    options = {"processingElements": elements, "batchSize": 2}
    artifact = sdk.build(colours, path, simulate=False, calibration=MIN_MAX, warboy=options)
    source, _, _, *flags = (artifact / "model.enf").read_text().splitlines()
    assert Path(source).name == "furiosa.onnx"
    assert flags == ["--target-npu", npu, "-b", "2"]
    assert read_info(artifact).summary.processing_elements == elements
    require_servable(read_info(artifact), simulate=False)


@pytest.mark.parametrize(
    ("script", "message"),
    [("echo out of SRAM >&2; exit 3", "exited with 3: out of SRAM"), ("", "wrote no model")],
)
def test_a_failed_compile_gives_its_reason_and_no_artifact(sdk, colours, tmp_path, script, message):
    with pytest.raises(Failure, match=message) as caught:
        sdk.build(colours, stand_in_compiler(tmp_path, script), simulate=False, calibration=MIN_MAX)
    assert caught.value.cause is Cause.COMPILE_FAILED
    assert not (sdk.last / "artifact").exists()


def test_a_model_that_failed_its_gate_is_not_compiled(sdk, colours, tmp_path):
    path = stand_in_compiler(tmp_path, "exit 1")
    artifact = sdk.build(
        colours, path, simulate=False, calibration={"method": "Percentile", "percentile": 51.0}
    )
    assert not read_info(artifact).summary.gate.passed


def test_a_new_compiler_does_not_get_the_old_ones_model_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(stand_in_compiler(tmp_path, "echo 0.10.0")))
    before = cache_tag("quantize", {})
    assert cache_tag("quantize", {}) == before
    stand_in_compiler(tmp_path, "echo 0.10.1")
    assert cache_tag("quantize", {}) != before
