import logging

import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import CPUS_VARIABLE
from quantfleet_runtime.store import cache, open_store
from quantfleet_runtime.targets.rngd import kernels
from tests.support.llm_configs import LLAMA, saved_again


@pytest.fixture
def compiled(tmp_path, plan_for, stand_in):
    stand_in.compiles(plan_for(LLAMA).config)

    def run(config=LLAMA, **options):
        store, output = open_store(str(tmp_path / "store")), tmp_path / "kernels.fxb"
        output.unlink(missing_ok=True)
        kernels.compile_kernels(plan_for(config, **options), cache.StoreCache(store), tmp_path, output)
        return output.read_bytes()

    return run


def test_fine_tunes_share_one_compilation_even_after_an_upgrade_of_ours(compiled, stand_in, monkeypatch):
    first = compiled()
    monkeypatch.setattr(cache, "tool_versions", lambda: {"torch": "99"})
    assert compiled(saved_again({**LLAMA, "eos_token_id": [7, 8], "initializer_range": 0.01})) == first
    assert first == stand_in.path.with_name("compiled.fxb").read_bytes()
    assert len(stand_in.calls("build")) == 1


def test_whatever_changes_the_kernels_compiles_again(compiled, stand_in):
    compiled()
    compiled({**LLAMA, "vocab_size": 128258})
    compiled({**LLAMA, "rms_norm_eps": 1e-6})
    compiled(maxModelLength=4096)
    compiled(optimizationLevel="O0")
    stand_in.on("version", "echo 'fxb v2026.4.1 (0123456)'")
    compiled()
    assert len(stand_in.calls("build")) == 6


@pytest.mark.parametrize(
    ("shell", "message"),
    [
        (
            "echo half >$3; echo 'error: mid_tokenwise: no tactic found' >&2; exit 1",
            "mid_tokenwise: no tactic",
        ),
        ("echo 'error: first'; seq 5000; echo last; exit 1", r"(?s)first.{1000,1600}last$"),
        ("echo Segmentation fault; exit 139", "exited with 139: Segmentation fault"),
        ("kill -9 $$", "memory"),
        ("true", "not a bundle"),
        ("echo half >$3", "not a bundle"),
    ],
)
def test_a_failed_compilation_is_explained_and_not_cached(compiled, stand_in, shell, message):
    stand_in.on("build", shell)
    with pytest.raises(Failure, match=message) as failure:
        compiled()
    assert failure.value.cause is Cause.COMPILE_FAILED
    stand_in.before("build", "")
    assert compiled() == stand_in.path.with_name("compiled.fxb").read_bytes()
    assert "--no-compiler-cache" in stand_in.calls("build")[1]


@pytest.mark.parametrize(("requested", "workers"), [("4", 4), ("0", 1), ("200", 64), ("", 64)])
def test_a_job_compiles_on_the_cpus_that_it_requested(compiled, stand_in, monkeypatch, requested, workers):
    monkeypatch.setattr(kernels, "cpu_limit", lambda: 64)
    monkeypatch.setenv(CPUS_VARIABLE, requested)
    compiled()
    assert f"--concurrency={workers}" in stand_in.calls("build")[0]


def test_an_upgrade_in_the_middle_of_a_build_mislabels_no_kernels(plan_for, stand_in, tmp_path):
    plan, store = plan_for(LLAMA), cache.StoreCache(open_store(str(tmp_path / "store")))
    stand_in.on("version", "echo 'fxb v2026.5.0 (0123456)'")
    with pytest.raises(Failure, match=r"changed from 2026\.4\.0.*rebuild"):
        kernels.compile_kernels(plan, store, tmp_path, tmp_path / "kernels.fxb")


def test_progress_is_logged_when_it_changes(compiled, caplog):
    with caplog.at_level(logging.INFO, "quantfleet_runtime"):
        compiled()
    progress = [line for line in caplog.messages if line.startswith("Compiled")]
    assert progress == ["Compiled 0 of 2 kernels", "Compiled 1 of 2 kernels"]
