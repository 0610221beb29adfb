"""Holds our table and the config that we write against Furiosa's own fxb."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.rngd import Rngd
from quantfleet_runtime.targets.rngd.config import patched_config
from quantfleet_runtime.targets.rngd.families import FAMILIES, family_of
from quantfleet_runtime.targets.rngd.fxb import Fxb
from quantfleet_runtime.targets.rngd.kernels import architecture
from quantfleet_runtime.targets.rngd.preflight import _from_table
from tests.support.llm_configs import CONFIGS, EXAONE, LLAMA, MISTRAL, QWEN3, QWEN3_MOE, saved_again

pytestmark = [pytest.mark.rngd, pytest.mark.usefixtures("fxb")]

FEW = {"optimizationLevel": "O0"}
FAMILY_CONFIGS = pytest.mark.parametrize(
    "config", [QWEN3, LLAMA, MISTRAL, EXAONE, QWEN3_MOE], ids=lambda config: config["model_type"]
)


@pytest.fixture
def dry_run(fxb, tmp_path):
    """With nothing of ours in between."""

    def run(config, *options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        arguments = ("./", "out.fxb", "--dry-run", "-O=O0", "--no-enable-sampler", *options)
        return Fxb(fxb).run("build", *arguments, folder=tmp_path)

    return run


@pytest.mark.parametrize(
    "name", [f"{family.name} {size.name}" for family in FAMILIES for size in family.sizes]
)
def test_every_size_in_the_table_passes_with_furiosas_own_parallelism(plan_for, dry_run, name):
    plan = plan_for(CONFIGS[name], **FEW)
    assert (f"{plan.family} {plan.size}", plan.warnings) == (name, ())
    unasked = dry_run(plan.config, "--max-model-len=1024")
    assert f"- tensor_parallel_size {plan.tensor_parallel_size}\n" in unasked.output


@pytest.mark.parametrize("elements", [16, 64])
def test_llama_70b_has_kernels_for_other_numbers_of_devices(plan_for, dry_run, tmp_path, elements):
    plan = plan_for(CONFIGS["Llama 70B"], tensorParallelSize=elements, **FEW)
    dry_run(plan.config, *plan.build_options(), "--dump-tc=sources")
    assert f"Dq_OUTER={plan.devices}," in (tmp_path / "sources/mid_tokenwise__tw1.tc").read_text()


def test_llama_8b_passes_in_bfloat16(plan_for):
    plan = plan_for(saved_again(LLAMA), precision="BF16", **FEW)
    assert (plan.size, plan.format, plan.warnings) == ("8B", "bfloat16", ())


def test_qwen3_moe_passes_with_the_context_of_its_later_versions(plan_for):
    assert plan_for({**QWEN3_MOE, "max_position_embeddings": 262_144}, **FEW).warnings == ()


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "Qwen3 4B"])
def test_a_fine_tune_has_the_architecture_of_furiosas_reference_model(fxb, name):
    """Otherwise no published bundle would ever be taken. The package holds the config.json of all but 4B."""
    ours, found = _from_table(saved_again(CONFIGS[name]), Rngd()), []
    for file in fxb.resolve().parents[1].glob("lib/*/site-packages/furiosa/kernels/*/common/*FP8*.json"):
        with suppress(Failure):
            found.append(architecture(_from_table(json.loads(file.read_text()), Rngd())))
    assert architecture(ours) in found


@FAMILY_CONFIGS
def test_what_a_shared_bundle_may_differ_in_reaches_no_kernel(dry_run, tmp_path, config):
    def sources(folder, patched):
        assert dry_run(patched, "--max-model-len=1024", f"--dump-tc={folder}").status == 0
        return {file.name: file.read_text() for file in (tmp_path / folder).iterdir()}

    tuned = {**config, "rope_theta": 12345.0, "eos_token_id": [7, 8], "bos_token_id": 6}
    assert architecture(_from_table(tuned, Rngd())) == architecture(_from_table(config, Rngd()))
    assert sources("tuned", patched_config(tuned)) == sources("base", patched_config(config)) != {}


def test_the_default_options_pass(plan_for):
    assert plan_for(CONFIGS["Qwen3 4B"]).tools.startswith("2026.4")


@FAMILY_CONFIGS
def test_a_fine_tune_saved_by_transformers_5_passes_only_as_we_write_it(plan_for, dry_run, config):
    saved = saved_again({**config, "vocab_size": config["vocab_size"] + 2})
    as_saved = {**saved, "quantization_config": family_of(config).quantization_config}
    assert "Invalid config override key" in dry_run(as_saved, "--max-model-len=1024").error()
    assert plan_for(saved, maxModelLength=128, **FEW).warnings == ()


@FAMILY_CONFIGS
def test_the_table_has_the_longest_context_of_the_kernels(dry_run, config):
    longer = patched_config({**config, "max_position_embeddings": family_of(config).longest_context + 1})
    assert "no attention bucket in the preset covers" in dry_run(longer).error()


def test_a_llama_without_rope_scaling_passes(plan_for):
    assert plan_for({**LLAMA, "rope_scaling": None, "max_position_embeddings": 8192}, **FEW).warnings == ()


def test_what_only_the_dry_run_knows_is_refused(plan_for):
    with pytest.raises(Failure, match="refuses the model") as refusal:
        plan_for({**QWEN3, "max_position_embeddings": 512}, **FEW)
    assert refusal.value.cause is Cause.UNSUPPORTED_MODEL
    with pytest.raises(Failure, match=r"38 layers; set rngd\.allowNearestEntry"):
        plan_for({**MISTRAL, "num_hidden_layers": 38}, **FEW)


@pytest.mark.parametrize(
    ("hidden", "intermediate", "heads", "devices"),
    [(2048, 6144, 16, 1), (5120, 17408, 40, 4)],
    ids=["1.7B", "14B"],
)
def test_an_unlisted_qwen3_gets_the_devices_of_the_nearest_kernels(
    plan_for, hidden, intermediate, heads, devices
):
    shape = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": heads}
    plan = plan_for({**QWEN3, **shape}, allowNearestEntry=True, **FEW)
    assert (len(plan.warnings), plan.devices) == (1, devices)


def test_smollm2_can_be_simulated_but_gets_no_fp8_kernels(plan_for):
    config = json.loads(
        Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")).read_text()
    )
    with pytest.raises(Failure, match="allowNearestEntry"):
        plan_for(config, simulate=True, **FEW)
    assert "can be simulated" in plan_for(config, simulate=True, allowNearestEntry=True, **FEW).warnings[1]
    with pytest.raises(Failure, match=r"bfloat16 kernels.*rngd\.precision to BF16"):
        plan_for(config, allowNearestEntry=True, **FEW)
    assert len(plan_for(config, allowNearestEntry=True, precision="BF16", **FEW).warnings) == 1
