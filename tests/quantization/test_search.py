"""What `Auto` chooses. Models and answers are real; speed is a formula, so that no test needs a clock."""

import math
from dataclasses import replace
from unittest.mock import MagicMock

import pytest

from quantfleet_api.spec.gate import Gate
from quantfleet_api.spec.quantization import Quantization
from quantfleet_runtime.core.samples import write_samples
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.quantization import search, space, trials
from quantfleet_runtime.quantization.outlook import Outlook
from quantfleet_runtime.quantization.recipe import Recipe
from quantfleet_runtime.quantization.tuning import Tuning
from quantfleet_runtime.targets import load_target
from tests.support import graphs, models


@pytest.fixture
def latency(monkeypatch):
    """Sets the relative latency of each approach. Each layer kept in float adds 0.05; fusing saves 0.01."""
    by_approach, built, quantize = {"Static": 0.4, "Dynamic": 0.5}, [], trials.quantize

    def recording(graph, recipe, *rest):
        built.append(recipe)
        return quantize(graph, recipe, *rest)

    def formula(self, engine):
        chosen = built[-1].options
        return by_approach[chosen.approach] + 0.05 * len(chosen.exclude_nodes or ()) - 0.01 * built[-1].fused

    monkeypatch.setattr(trials, "quantize", recording)
    monkeypatch.setattr(Tuning, "relative_latency", formula)
    return by_approach


@pytest.fixture(scope="module")
def easy(tmp_path_factory):
    return graphs.prepare(tmp_path_factory.mktemp("easy"), graphs.perceptron(layers=2), graphs.vectors)


@pytest.fixture(scope="module")
def outliers(tmp_path_factory):
    return graphs.prepare(tmp_path_factory.mktemp("outliers"), graphs.perceptron([1, 4]), graphs.vectors)


def options(built):
    return built.result.recipe["quantization"]


@pytest.mark.parametrize("fastest", ["Static", "Dynamic"])
def test_the_fastest_recipe_that_passes_wins_and_nothing_more_is_tried(easy, latency, fastest):
    latency[fastest] = 0.3
    built = graphs.build(easy)
    assert options(built)["approach"] == fastest
    candidates = built.result.search.candidates
    assert len(candidates) == 2
    assert [c.name for c in candidates if c.chosen] == [built.result.name]
    assert {layer.name for layer in built.result.search.sensitivity} == {"layer0", "layer1"}


@pytest.mark.parametrize(("slower", "pays"), [(1.01, True), (1.045, False)])
def test_of_two_about_equally_fast_the_more_accurate_wins_if_it_pays(easy, latency, slower, pays):
    latency["Dynamic"] = latency["Static"] * slower
    candidates = graphs.build(easy).result.search.candidates
    assert max(candidates, key=lambda c: c.agreement).chosen == pays
    assert min(candidates, key=lambda c: c.relative_latency).chosen != pays


def test_a_model_slower_than_float_is_not_chosen_unless_asked_for(easy, latency):
    latency.update(Static=1.2, Dynamic=1.1)
    built = graphs.build(easy)
    assert built.result.name == "Float, not quantized"
    assert built.path.read_bytes() == easy.model.read_bytes()
    assert "no quantized recipe was faster" in built.result.warnings[0]
    asked = graphs.build(easy, approach="Static")
    assert asked.dequantizer("layer0")
    assert [c.relative_latency for c in asked.result.search.candidates if c.chosen] == [1.2]


def test_float_is_served_with_a_warning_when_nothing_would_pass(easy, latency):
    built = graphs.build(easy, gate={"minAgreementPercent": 99.99})
    assert options(built) == {"approach": "None"}
    assert "likely enough to pass the gate" in built.result.warnings[0]
    assert not any(candidate.chosen for candidate in built.result.search.candidates)


def test_outliers_are_smoothed_before_any_layer_is_given_up(outliers, latency):
    built = graphs.build(outliers, gate={"minAgreementPercent": 90.0})
    assert options(built)["smoothing"]
    assert options(built)["excludeNodes"] == []
    assert built.error() < 0.1


def test_only_the_layers_that_do_the_damage_stay_in_float(outliers, latency):
    built = graphs.build(outliers, smoothing=False)
    assert sorted(options(built)["excludeNodes"]) == ["layer1", "layer4"]
    assert [layer.kept_in_float for layer in built.result.search.sensitivity] == [True] * 2 + [False] * 4
    assert built.error() < 0.05


def test_a_dynamic_bert_gets_fused_attention_when_that_is_faster(tmp_path, latency):
    built = graphs.build(models.prepared("text", tmp_path / "prepared"), approach="Dynamic")
    assert built.operators["QAttention"] == 2
    assert built.result.recipe["optimization"] == {"fusions": ["Attention"]}
    assert built.error() < 0.02


def test_a_harmful_method_is_obeyed(easy, latency):
    built = graphs.build(easy, {"method": "Percentile", "percentile": 51})
    assert built.result.recipe["calibration"]["percentile"] == 51
    assert options(built)["excludeNodes"] == []
    assert built.error() > 0.3


def test_without_time_one_recipe_is_tried(outliers, latency):
    built = graphs.build(outliers, searchSeconds=0)
    assert len(built.result.search.candidates) == 1
    assert "raise quantization.searchSeconds" in built.result.warnings[0]


def test_the_gates_rows_do_not_steer_the_search(tmp_path, easy, latency):
    spoiled = graphs.prepare(tmp_path, graphs.perceptron(layers=2), graphs.vectors)
    write_samples(spoiled.samples_file("gate"), [replace(row, inputs={}) for row in easy.gate()])
    assert graphs.build(spoiled).path.read_bytes() == graphs.build(easy).path.read_bytes()


def test_another_method_or_gate_needs_no_new_calibration(tmp_path):
    def key(**written):
        return load_target("CPU").calibration_inputs(graphs.context_for(tmp_path, **written))

    assert key() == key(calibration={"method": "Entropy"}, gate={"maxDropPoints": 2.0}, perChannel=False)
    assert key() != key(operatorTypes=["Softmax"])


def chance(changed, rows, gate_rows=1000, **gate):
    outlook = Outlook(Gate.model_validate(gate), Criterion("agreement", None, 5.0), gate_rows)
    return outlook.chance([0.0] * changed + [1.0] * (rows - changed), [changed / rows] * rows, None)


def test_a_recipe_that_only_just_passes_on_the_tuning_rows_is_not_trusted():
    assert chance(24, 500) < 0.7
    assert chance(10, 500) > 0.99
    assert chance(1, 50) < chance(10, 500)
    assert chance(15, 500, gate_rows=200) < chance(15, 500)
    assert chance(15, 500, requireConfidence=True) < chance(15, 500)


def trial(latency, distance, chance):
    return trials.Trial(None, None, [], latency, [distance] * 100, chance=chance)


def test_a_lucky_row_does_not_beat_closer_answers_at_the_same_speed():
    lucky, closer = trial(0.3, 0.032, 0.83), trial(0.3, 0.023, 0.72)
    assert closer.beats(lucky)
    assert not lucky.beats(closer)
    assert lucky.beats(trial(0.3, 0.023, 0.3))


def test_slightly_closer_answers_do_not_pay_for_a_slower_model():
    assert trial(0.3, 0.024, 0.75).beats(trial(0.312, 0.023, 0.77))
    assert trial(0.312, 0.018, 0.77).beats(trial(0.3, 0.024, 0.75))


def test_a_tie_goes_to_the_recipe_that_is_worth_more_than_the_float_model():
    risky, safer = trial(0.7, 0.022, 0.8), trial(0.73, 0.021, 0.94)
    assert risky.merit < 1 < safer.merit
    assert safer.beats(risky)
    assert not risky.beats(safer)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Runs stand-ins of a given latency and distance through the real trials, against a 98% gate."""
    rows, engines = 512, {}
    tuning = MagicMock(reference=[None] * rows)
    tuning.__len__.return_value = rows
    tuning.score.return_value = None
    tuning.answers = lambda engine, start, stop: engine.answers[start:stop]
    tuning.relative_latency = lambda engine: engine.latency
    tuning.agreements, tuning.distances = (
        lambda answers, part=part: [a[part] for a in answers] for part in (0, 1)
    )

    def quantize(graph, recipe, statistics, path, learned):
        path.parent.mkdir()
        engines[path] = recipe
        return []

    monkeypatch.setattr(trials, "quantize", quantize)
    monkeypatch.setattr(trials, "open_engine", lambda path, *_, **__: engines[path])
    monkeypatch.setattr(Outlook, "harm", lambda self, rows: None)
    outlook = Outlook(Gate(), Criterion("agreement", None, 2.0), 1000)
    real = trials.Trials(None, MagicMock(of=lambda _: (None, None)), tuning, outlook, tmp_path, math.inf)

    def run(latency, distance, rival=None, fused=False):
        every = round(1 / distance)
        answers = [(float(row % every != every // 2), distance) for row in range(rows)]
        return real.run(MagicMock(latency=latency, answers=answers, on_openvino=False, fused=fused), rival)

    run.search = real
    return run


def test_a_slower_recipe_that_would_pass_beats_a_fast_one_that_may_not(measure):
    assert measure(0.25, 0.021).chance < 0.5
    assert measure(0.5, 0.012) is measure.search.best


def test_a_recipe_that_is_no_faster_and_no_closer_is_dropped_and_not_believed(measure):
    first, second = measure(0.5, 0.012), measure(0.5, 0.0195)
    variant = measure(0.5, 0.03, rival=second)
    assert [len(each.distances) for each in (first, second, variant)] == [512, 16, 16]
    assert variant.dropped
    assert variant.chance <= second.chance <= first.chance
    assert measure.search.best is first


def test_a_slower_step_that_only_looks_safer_is_not_built_upon(measure, monkeypatch):
    start, given = measure(0.5, 0.021), []
    lucky = replace(start, recipe=MagicMock(), latency=0.65, distances=[0.02] * 512, chance=0.99)
    assert lucky.beats(start)
    steps = [(name, lambda recipe: given.append(recipe) or lucky.recipe) for name in ("first", "second")]
    monkeypatch.setattr(space, "steps", lambda *_: steps)
    monkeypatch.setattr(measure.search, "run", lambda recipe, rival: lucky)
    assert search._refine(MagicMock(), measure.search, start, math.inf, set()) is start
    assert given == [start.recipe] * 2


def test_a_step_that_is_only_a_little_closer_is_dropped_however_lucky(measure):
    first = measure(0.5, 0.02)
    slightly, clearly = (measure(0.5, distance, rival=first) for distance in (0.0195, 0.01))
    assert (len(slightly.distances), slightly.dropped) == (48, True)
    assert (len(clearly.distances), measure.search.best) == (512, clearly)


def test_a_fused_recipe_takes_its_rivals_verdict_only_if_it_answers_alike(measure):
    first = measure(0.5, 0.012)
    broken = measure(0.47, 0.1, rival=first, fused=True)
    assert (broken.dropped, measure.search.best) == (True, first)
    same = measure(0.47, 0.012, rival=first, fused=True)
    assert (len(same.distances), same.chance, measure.search.best) == (48, first.chance, same)


def test_of_one_recipe_on_two_engines_the_faster_is_refined_unless_it_is_far_worse():
    recipe = Recipe(Quantization(approach="Static"))
    ours = replace(trial(0.51, 0.023, 0.79), recipe=recipe)
    other = replace(trial(0.5, 0.028, 0.72), recipe=recipe.but(engine="OpenVINO"))
    assert search._most_promising([ours, other]) is other
    assert search._most_promising([ours, replace(other, chance=0.3)]) is ours
    assert search._most_promising([ours, replace(other, recipe=recipe.but(approach="Dynamic"))]) is ours


def test_a_step_is_not_dropped_on_rows_that_miss_its_rivals_damage():
    step = replace(trial(0.5, 0.004, 1), distances=[0.004] * 48)
    rare = replace(step, distances=[0.004] * 98 + [0.9] * 2)
    assert step.is_outdone(trial(0.5, 0.004, 0.3), 0.95)
    assert not step.is_outdone(rare, 0.95)
    assert replace(step, distances=[0.008] * 48).is_outdone(rare, 0.95)
