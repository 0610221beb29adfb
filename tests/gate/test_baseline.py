"""A new model against the serving revision's artifact, on graphs whose answers are known."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers

from quantfleet_api.jobs import ArtifactSummary, GateFigures
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.core.artifact import ArtifactInfo, Execution
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.samples import Sample, SampleFile, write_samples
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.gate.baseline import compare
from quantfleet_runtime.gate.comparison import Baseline
from quantfleet_runtime.gate.criterion import check_gate
from quantfleet_runtime.gate.scoring import score_rows
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.settings import EmbeddingSettings, TaskSettings, TextInput, TextSettings
from tests.support.small_builds import graph, node

STRICT = {"baseline": {"maxDropPoints": 1}}
WORDS = 100
PETS = ["cat", "dog", "eel"]
TRUTH = np.arange(WORDS) % 3


def lookup(table, task="TextClassification", labels=(), order=None, batch_max=False):
    """A model that answers the word "wN" with row N of `table`. `order` shuffles its token ids, and
    `batch_max` makes it right only for a row that runs alone."""
    order = np.arange(WORDS) if order is None else order
    stored = np.empty_like(table, np.float32)
    stored[order] = table
    nodes = [node("Gather", ["table", "ids"], ["rows"])]
    if task == "TextClassification":
        nodes.append(node("ReduceMean", ["rows"], ["own"], axes=[1], keepdims=0))
    if batch_max:
        nodes += [node("ReduceMax", ["own"], ["most"], axes=[0]), node("Max", ["own", "most"], ["shared"])]
    nodes.append(node("Identity", nodes[-1].output, ["out"]))
    body = helper.make_graph(
        nodes,
        "lookup",
        [helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, ["batch", "length"])],
        [helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(stored, "table")],
    )
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": int(order[n]) for n in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    settings = TaskSettings(
        task=task,
        labels=list(labels),
        outputs=["out"],
        text=TextSettings(
            inputs=[TextInput(name="ids", holds="ids")], max_length=8, stride=1, paddable=False
        ),
        embedding=EmbeddingSettings() if task == "Embedding" else None,
    )
    return (
        helper.make_model(body, opset_imports=[helper.make_opsetid("", 13)], ir_version=8),
        settings,
        tokenizer,
    )


def classifier(names=PETS, wrong=(), task="TextClassification", truth=TRUTH, known=PETS, **options):
    """Says `known[truth[N]]` for word N if it has that class, and another class for the words in `wrong`."""
    said = [names.index(known[right]) if known[right] in names else 0 for right in truth]
    said = [(index + (word in wrong)) % len(names) for word, index in enumerate(said)]
    return lookup(5 * np.eye(len(names))[said], task, names, **options)


def linear(weights, given="x", output="y"):
    model = graph(
        [node("MatMul", [given, "w"], [output])],
        {given: ["n", 4]},
        {output: ["n", np.shape(weights)[1]]},
        {"w": weights},
    )
    return (
        model,
        TaskSettings(task="Tensors", tensors=[TensorSpec(name=given, dtype="float32", shape=[-1, 4])]),
        None,
    )


LABELLED = [Sample({"text": f"w{word}"}, int(label)) for word, label in enumerate(TRUTH)]
UNLABELLED = [replace(sample, label=None) for sample in LABELLED]
VECTORS = [Sample({"x": row}) for row in np.random.default_rng(0).normal(size=(50, 1, 4)).astype(np.float32)]


@pytest.fixture
def judged(tmp_path):
    def save(name, made, execution):
        model, settings, tokenizer = made
        folder = tmp_path / name
        settings.save(folder / "task")
        onnx.save(model, folder / "model.onnx")
        if tokenizer:
            tokenizer.save(str(folder / "task/tokenizer.json"))
        gate = GateFigures(passed=True, metric="any", float=0, quantized=0, samples=1, scored_on="Artifact")
        summary = ArtifactSummary(task=settings.task, recipe="given", gate=gate)
        info = ArtifactInfo(target="CPU", summary=summary, execution=execution)
        (folder / "artifact.json").write_text(info.as_json())
        return folder

    def run(old, new, samples=LABELLED, gate=STRICT, float_model=None, same=False, execution=None):
        write_samples(tmp_path / "rows", samples)
        rows, limits = SampleFile(tmp_path / "rows"), Gate.model_validate(gate)
        folders = save("float", float_model or new, Execution()), save("new", new, Execution())
        task = load_task(folders[0] / "task")
        scored = (score_rows(OnnxEngine(f / "model.onnx"), task, rows, Execution(), "model") for f in folders)
        criterion = check_gate(limits, task, labelled=samples[0].label is not None)
        serving = Baseline("sha256:old", save("old", old, execution or Execution()), same_float_model=same)
        return compare(limits, criterion, task, rows, *scored, serving)

    return run


def test_a_worse_model_is_refused_with_a_limit_and_warned_about_without(judged):
    refused = judged(classifier(), classifier(wrong=range(31)))
    assert (refused.compared, refused.passed, refused.worse) == (True, False, True)
    assert (refused.serving, refused.quantized, refused.samples) == (100, 69, 100)
    assert 20 < refused.interval.low < refused.drop_points < refused.interval.high < 45
    assert "69.00 against the serving revision's 100.00" in refused.reason
    for gate in ({}, {"baseline": {"maxDropPoints": 50}}):
        allowed = judged(classifier(), classifier(wrong=range(31)), gate=gate)
        assert (allowed.passed, allowed.worse) == (True, True)


@pytest.mark.parametrize(("old", "new", "passed"), [(0, 1, True), (0, 2, False), (30, 0, True), (0, 0, True)])
def test_a_drop_of_exactly_the_limit_passes_and_so_does_a_gain(judged, old, new, passed):
    found = judged(classifier(wrong=range(old)), classifier(wrong=range(new)))
    assert (found.passed, found.worse) == (passed, not passed)
    assert found.drop_points == pytest.approx(new - old)


def test_with_require_confidence_the_interval_decides(judged):
    unsure = judged(classifier(), classifier(), gate=STRICT | {"requireConfidence": True})
    assert (unsure.passed, unsure.worse) == (False, False)
    assert "needs more rows" in unsure.reason
    assert judged(classifier(wrong=range(30)), classifier(), gate=STRICT | {"requireConfidence": True}).passed


def test_the_serving_revision_runs_with_its_own_tokenizer_and_batching(judged):
    old = classifier(order=np.random.default_rng(0).permutation(WORDS), batch_max=True)
    assert judged(old, classifier(), execution=Execution(independent_rows=False)).serving == 100
    assert judged(old, classifier()).serving < 50


@pytest.mark.parametrize("metric", ["accuracy", "macroF1", "matthews"])
@pytest.mark.parametrize(
    "old",
    [
        classifier(["eel", "cat", "dog"]),
        classifier(["owl", "dog", "eel", "cat"]),
        classifier(["EEL", "Cat", "Dog"], known=["Cat", "Dog", "EEL"]),
        classifier(["LABEL_0", "LABEL_1", "LABEL_2"], known=["LABEL_0", "LABEL_1", "LABEL_2"]),
    ],
    ids=["reordered", "with one more", "in another case", "unnamed"],
)
def test_classes_are_matched_by_name(judged, old, metric):
    found = judged(old, classifier(wrong=range(10)), gate=STRICT | {"metric": metric})
    assert (found.serving, found.samples, found.passed) == (pytest.approx(100), 100, False)


def test_repeated_class_names_are_matched_in_order(judged):
    new = lookup(np.eye(3)[TRUTH], labels=["crane", "crane", "eel"])
    old = lookup(np.eye(3)[(TRUTH + 1) % 3], labels=["eel", "crane", "crane"])
    assert judged(old, new).serving == 100


def test_the_gains_of_a_new_class_do_not_hide_a_loss_on_the_others(judged):
    found = judged(classifier(["dog", "cat"]), classifier(wrong=[0, 1, 3, 4, 6, 7]))
    assert (found.serving, found.samples, found.passed) == (100, 67, False)
    assert "of the classes that both have" in found.reason


def test_tags_are_matched_by_name_too(judged):
    tags = ["O", "B-CAT", "B-EEL"]
    rows = [Sample({"tokens": [f"w{word}"]}, [tags[label]]) for word, label in enumerate(TRUTH)]
    old = classifier(["B-CAT", "O"], task="TokenClassification", known=tags)
    found = judged(old, classifier(tags, range(10), "TokenClassification", known=tags), rows)
    assert (found.metric, found.serving, found.samples, found.passed) == ("f1", 100, 67, False)


def test_without_labels_two_quantizations_are_scored_against_their_float_model(judged):
    rough, fine = classifier(wrong=range(10)), classifier(wrong=[50])
    better = judged(rough, fine, UNLABELLED, float_model=classifier(), same=True)
    assert (better.serving, better.quantized, better.passed) == (90, 99, True)
    worse = judged(fine, rough, UNLABELLED, float_model=classifier(), same=True)
    assert (worse.passed, worse.worse) == (False, True)


def test_without_labels_another_model_passes_only_if_few_answers_change(judged):
    close = judged(classifier(["eel", "cat", "dog"]), classifier(wrong=[0]), UNLABELLED)
    assert (close.compared, close.passed, close.worse) == (True, True, False)
    far = judged(classifier(), classifier(wrong=range(31)), UNLABELLED)
    assert (far.compared, far.passed) == (False, False)
    assert "69.00, and only labels" in far.reason


def embedder(width, noise=0.0):
    random, angles = np.random.default_rng(width), np.linspace(0, 3, WORDS)
    table = np.stack([np.cos(angles), np.sin(angles)], 1) @ np.linalg.qr(random.normal(size=(width, 2)))[0].T
    return lookup(table + noise * random.normal(size=table.shape), "Embedding")


def test_embeddings_of_different_spaces_compare_by_labelled_pairs(judged):
    pairs = [Sample({"text": "w0", "textPair": f"w{word}"}, float(-word)) for word in range(WORDS)]
    assert judged(embedder(8), embedder(16), pairs).passed
    found = judged(embedder(8), embedder(16, noise=0.3), pairs)
    assert (found.metric, found.serving, found.passed) == ("spearman", pytest.approx(100), False)


def test_tensors_compare_by_how_far_they_move(judged):
    exact, close, far = (linear(scale * np.eye(4)) for scale in (1, 1.001, 1.2))
    assert judged(exact, close, VECTORS).passed
    assert not judged(exact, far, VECTORS).compared
    assert judged(far, close, VECTORS, float_model=exact, same=True).passed
    assert judged(close, far, VECTORS, float_model=exact, same=True).worse


@pytest.mark.parametrize(
    ("old", "new", "samples", "words"),
    [
        (embedder(8), classifier(), LABELLED, "its task is Embedding"),
        (classifier(["ant", "bee"]), classifier(), LABELLED, "no class in common"),
        (lookup(np.ones((WORDS, 1))), classifier(), LABELLED, "with a number"),
        (classifier(["cat", "owl"]), classifier(), LABELLED[:30], "only 10 of the gate's rows"),
        (embedder(8), embedder(16), UNLABELLED, "have 8 values and these have 16"),
        (linear(np.diag([900, 900, 1, 1])), linear(np.diag([900, 900, 0, 0])), VECTORS, 'in the output "y"'),
        (linear(np.eye(4), given="z"), linear(np.eye(4)), VECTORS, 'the tensor "z" is missing'),
        (linear(np.eye(4), output="z"), linear(np.eye(4)), VECTORS, "its outputs are z, not y"),
    ],
)
def test_what_cannot_be_compared_says_why_and_passes_only_without_a_limit(judged, old, new, samples, words):
    for gate, passed in ((STRICT, False), ({}, True)):
        found = judged(old, new, samples, gate)
        assert (found.compared, found.passed, found.worse, found.serving) == (False, passed, False, None)
        assert words in found.reason


def test_a_new_float_model_that_lost_a_class_is_worse_although_the_overall_limit_holds(judged):
    old, new = classifier(), classifier(wrong=range(2, WORDS, 3))
    refused = judged(old, new, gate={"baseline": {"maxDropPoints": 50}})
    assert (refused.passed, refused.worse, refused.lost[0]) == (False, True, 'the class "eel"')
    assert 'class "eel" fell from 100.0 to 0.0' in refused.reason


def test_bare_outputs_compare_whether_or_not_their_values_are_numbered(judged):
    def numbered(count, made):
        return made[0], made[1].model_copy(update={"labels": list(map(str, range(count)))}), None

    assert judged(linear(np.eye(4)), numbered(4, linear(np.eye(4))), VECTORS).passed
    wider = judged(numbered(4, linear(np.eye(4))), numbered(5, linear(np.eye(4, 5))), VECTORS, gate={})
    assert (wider.passed, wider.compared) == (True, False)
    assert "its output has 4 values, not 5" in wider.reason
