import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.targets.rngd.config import patched_config
from quantfleet_runtime.targets.rngd.preflight import Plan
from tests.support.llm_configs import CONFIGS, EXAONE, LLAMA, MISTRAL, QWEN3, QWEN3_MOE

UNLISTED = {**QWEN3, "intermediate_size": 8192}


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("name", "devices", "length"),
    [
        ("Qwen3 4B", 1, 40960),
        ("Qwen3 32B", 4, 40960),
        ("Llama 70B", 4, 131072),
        ("Mistral NeMo 12B", 2, 131072),
    ],
)
def test_a_size_gets_its_devices_and_its_longest_context(plan_for, name, devices, length):
    plan = plan_for(CONFIGS[name])
    assert (f"{plan.family} {plan.size}", plan.devices, plan.max_model_length) == (name, devices, length)
    assert (plan.warnings, plan.tools) == ((), "2026.4.0 (b1baffa75)")
    assert Plan.model_validate_json(plan.as_json()) == plan


def test_the_users_options_reach_the_dry_run(plan_for, stand_in):
    plan = plan_for(CONFIGS["Llama 70B"], tensorParallelSize=16, maxModelLength=4096, optimizationLevel="O1")
    (arguments,) = stand_in.calls("dry-run")
    assert {"--tensor-parallel-size=16", "--max-model-len=4096", "--optim-level=O1"} <= set(arguments)
    assert plan.devices == 2


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LLAMA, {"tensorParallelSize": 32}, "Llama 8B take 8 processing elements"),
        (QWEN3, {"maxModelLength": 50_000}, "max_position_embeddings is 40960"),
        (MISTRAL, {"maxModelLength": 200_000}, "kernels for Mistral NeMo is 131072"),
        (UNLISTED, {}, "intermediate_size 8192.*allowNearestEntry.*Qwen3 4B, 8B, 32B"),
        ([], {}, "JSON object"),
    ],
)
def test_the_table_refuses_before_fxb_is_asked(plan_for, stand_in, config, options, message):
    with pytest.raises(Failure, match=message):
        plan_for(config, **options)
    assert stand_in.calls("dry-run") == []


@pytest.mark.parametrize("config", [UNLISTED, QWEN3], ids=["says the table", "says fxb alone"])
def test_the_nearest_entry_needs_permission_and_is_reported_once(plan_for, stand_in, config):
    stand_in.before("dry-run", "echo 'WARN No exact model registry entry; falling back to nearest entry' >&2")
    with pytest.raises(Failure, match="allowNearestEntry"):
        plan_for(config)
    plan = plan_for(config, allowNearestEntry=True)
    (warning,) = plan.warnings
    assert "nearest entry" in warning
    assert plan.size is None


@pytest.mark.parametrize(
    ("source", "message"),
    [("[F, D]/bf16", "bfloat16 kernels"), ("Dq_OUTER=4, [F, D]/f8_e4", "kernels for 4 devices")],
)
def test_kernels_that_do_not_fit_stop_all_but_a_simulation(plan_for, stand_in, source, message):
    stand_in.on("dry-run", f"mkdir sources; echo '{source}' >sources/mid_tokenwise__tw1.tc")
    with pytest.raises(Failure, match=message):
        plan_for(QWEN3)
    assert message in plan_for(QWEN3, simulate=True).warnings[0]


def test_a_refusal_of_the_dry_run_is_quoted(plan_for, stand_in):
    stand_in.on(
        "dry-run", "echo '- a summary'; echo 'error: AssertionError: heads do not divide' >&2; exit 1"
    )
    with pytest.raises(
        Failure, match=r"refuses the model: AssertionError: heads do not divide\. RNGD"
    ) as refusal:
        plan_for(QWEN3)
    assert refusal.value.cause is Cause.UNSUPPORTED_MODEL


def test_a_dry_run_that_is_killed_does_not_blame_the_model(plan_for, stand_in):
    stand_in.on("dry-run", "kill -9 $$")
    with pytest.raises(Failure, match="memory") as refusal:
        plan_for(QWEN3)
    assert refusal.value.cause is Cause.COMPILE_FAILED


@pytest.mark.usefixtures("no_fxb")
def test_without_fxb_only_a_simulation_goes_on(plan_for):
    plan = plan_for(QWEN3, simulate=True)
    assert plan.tools is None
    assert "dry run did not run" in plan.warnings[0]
    with pytest.raises(Failure, match="make install-rngd") as refusal:
        plan_for(QWEN3)
    assert refusal.value.cause is Cause.TOOL_MISSING


def test_a_broken_fxb_stops_even_a_simulation(plan_for, stand_in, monkeypatch):
    stand_in.on("version", "echo \"ModuleNotFoundError: No module named 'furiosa'\"; exit 1")
    with pytest.raises(Failure, match=r"does not work.*ModuleNotFoundError"):
        plan_for(QWEN3, simulate=True)
    stand_in.path.write_text("#!/moved/bin/python\n")
    with pytest.raises(Failure, match="cannot be started"):
        plan_for(QWEN3, simulate=True)
    monkeypatch.setenv("QUANTFLEET_FXB", "/nowhere/fxb")
    with pytest.raises(Failure, match="QUANTFLEET_FXB names /nowhere/fxb"):
        plan_for(QWEN3, simulate=True)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (QWEN3, {"precision": "BF16"}, "only Llama is built in BF16"),
        (patched_config(LLAMA), {"precision": "BF16"}, "already quantized.*as rngd.precision says"),
        (LLAMA, {"precision": "BF16"}, "FP8 kernels for this size"),
        ({**EXAONE, "layer_types": ["full_attention"] * 64}, {}, "layer_types other than"),
        ({**EXAONE, "sliding_window": None}, {}, "layer_types other than"),
        ({**QWEN3_MOE, "norm_topk_prob": False}, {}, "norm_topk_prob of False"),
        ({**QWEN3_MOE, "mlp_only_layers": [0]}, {}, "mlp_only_layers"),
        ({**QWEN3_MOE, "num_experts": 4}, {}, "more num_experts_per_tok"),
    ],
)
def test_what_the_kernels_would_compute_otherwise_is_refused(plan_for, stand_in, config, options, message):
    with pytest.raises(Failure, match=message):
        plan_for(config, **options)
