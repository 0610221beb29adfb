import pytest

from quantfleet_api.failures import Failure
from quantfleet_runtime.targets.rngd.bundle import take_bundle
from tests.support.fxb import write_bundle
from tests.support.llm_configs import LLAMA


@pytest.fixture
def plan(plan_for, stand_in):
    return plan_for(LLAMA)


@pytest.fixture
def take(plan, tmp_path):
    def run(fetched):
        take_bundle(fetched, plan, tmp_path, tmp_path / "taken")
        return (tmp_path / "taken").read_bytes()

    return run


def test_the_bundle_that_fits_is_picked_from_a_folder(take, plan, tmp_path):
    (folder := tmp_path / "repository/kernels").mkdir(parents=True)
    with pytest.raises(Failure, match=r"holds no \.fxb file"):
        take(folder.parent)
    write_bundle(folder / "a.fxb", plan.config, elements=32)
    fitting = write_bundle(folder / "b.fxb", plan.config, head_dim=128, key_of_a_later_release=1)
    assert take(folder.parent) == fitting.read_bytes()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"vocab_size": 128258}, "vocab_size is 128258, and the model's is 128256"),
        ({"head_dim": 64}, "head_dim is 64"),
        ({"quant_method": None}, "quant_method is null"),
        ({"architecture": "Qwen3ForCausalLM"}, "Qwen3ForCausalLM"),
        ({"elements": 32}, "tensor-parallel size of 32"),
        ({"context": 4096}, "set rngd.maxModelLength to 4096"),
    ],
)
def test_a_bundle_for_something_else_is_refused_even_without_fxb(
    take, plan, tmp_path, no_fxb, other, message
):
    with pytest.raises(Failure, match=f"{message}.*remove rngd.kernels"):
        take(write_bundle(tmp_path / "named.fxb", plan.config, **other))
    assert not (tmp_path / "taken").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-30],
        lambda data: data.replace(b"stand-in kernel", b"stand-in kennel"),
        lambda data: data.replace(b"manifest.json", b"manifest.yaml"),
        lambda data: data.replace(b"edfs/attention.edf", b"edfs/attention.old", 1),
        lambda _: b"version https://git-lfs.github.com/spec/v1\n",
    ],
)
def test_a_damaged_bundle_is_refused(take, plan, tmp_path, damage):
    bundle = write_bundle(tmp_path / "named.fxb", plan.config)
    bundle.write_bytes(damage(bundle.read_bytes()))
    with pytest.raises(Failure, match=r"named\.fxb is not a bundle"):
        take(bundle)


@pytest.mark.parametrize(
    ("command", "shell", "message"),
    [
        ("add", "echo 'error: unsupported format_version 3'; exit 1", "format_version 3"),
        ("check", "echo 'No compatible cached FXB'; exit 1", "another model"),
        ("check", "echo 'local  1 MiB  2026.3.0 (0a1b2c) — stale  x.fxb'", r"compiler 2026\.3\.0"),
        ("check", "echo 'local  1 MiB  -  x.fxb'", "does not say that it comes from the compiler"),
        ("inspect", "echo '[0] size=512  dtype=bf16'", "bfloat16 weights"),
    ],
)
def test_what_fxb_objects_to_is_refused(take, plan, stand_in, tmp_path, command, shell, message):
    stand_in.on(command, shell)
    with pytest.raises(Failure, match=message):
        take(write_bundle(tmp_path / "named.fxb", plan.config))
