"""Language models write the most, and through libraries that give no error number."""

import subprocess
import tempfile

import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import BUILD_STAGES, JobRequest
from quantfleet_runtime.core.full_disk import is_full_disk
from quantfleet_runtime.stages.pipeline import run_stage
from tests.support.language_models import rngd_spec, tiny_model, write_text


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "small"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root on Linux")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_wherever_the_disk_fills_up_the_build_says_so_and_passes_with_more(small_disk, tmp_path, monkeypatch):
    spec, digests = rngd_spec(tiny_model(tmp_path / "model"), write_text(tmp_path / "text.jsonl")), {}
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    for stage in BUILD_STAGES:
        request = JobRequest(
            stage=stage, spec=spec, simulate=True, repository=str(tmp_path / "store"), inputs=digests
        )
        causes = []
        for kilobytes in (4 * 2**power for power in range(14)):
            subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", small_disk], check=True)
            result = run_stage(request, local_root=tmp_path)
            if result.cause is None:
                break
            causes.append(result.cause)
        assert (set(causes), result.cause) == ({Cause.DISK_FULL}, None), stage
        digests[stage] = result.digest


@pytest.mark.parametrize(("cause", "full"), [(Cause.COMPILE_FAILED, True), (Cause.INVALID_DATA, False)])
def test_a_tools_words_count_and_the_users_data_does_not(cause, full):
    assert is_full_disk(Failure(cause, "it says: No space left on device (os error 28)")) is full
