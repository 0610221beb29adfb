from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from quantfleet_api.spec.model import TaskName
from quantfleet_runtime.tasks import create_task, task_class
from quantfleet_runtime.tasks.base import Answer, Encoded
from quantfleet_runtime.tasks.question_answering import Span
from quantfleet_runtime.tasks.settings import TaskSettings
from quantfleet_runtime.tasks.token_classification import Tagging, entities


def task_of(name, **settings):
    return create_task(TaskSettings(task=name, outputs=["logits"], **settings), None)


def answers_of(task, logits):
    return [task.decode(Encoded({}), {"logits": np.array([row], np.float32)}) for row in logits]


def score(task, name, answers, labels):
    return task.metrics[name].score(task.metrics[name].rows(answers, labels))


def test_a_binary_classifier_is_scored_as_textbooks_score_it():
    task = task_of("TextClassification", labels=["no", "yes"])
    # 3 true positives, 1 false positive, 2 false negatives, 4 true negatives.
    answers = answers_of(task, np.eye(2)[[1, 1, 1, 1, 0, 0, 0, 0, 0, 0]])
    labels = [1, 1, 1, 0, 1, 1, 0, 0, 0, 0]

    assert score(task, "accuracy", answers, labels) == pytest.approx(70)
    assert score(task, "f1", answers, labels) == pytest.approx(100 * 6 / 9)
    assert score(task, "macroF1", answers, labels) == pytest.approx(50 * (6 / 9 + 8 / 11))
    assert score(task, "matthews", answers, labels) == pytest.approx(100 * 10 / np.sqrt(4 * 5 * 5 * 6))


def test_top5_counts_a_label_among_the_five_best():
    task = task_of("ImageClassification", labels=list("abcdefg"))
    answers = answers_of(task, [[7, 6, 5, 4, 3, 2, 1]] * 4)

    assert score(task, "top1", answers, [0, 1, 4, 5]) == 25
    assert score(task, "top5", answers, [0, 1, 4, 5]) == 75
    assert "top5" not in task_of("ImageClassification", labels=list("abcde")).metrics


def test_chance_is_the_share_of_the_commonest_class():
    assert task_of("TextClassification", labels=["a", "b"]).metrics["accuracy"].chance([0, 0, 0, 1]) == 75


def test_a_regression_is_scored_by_correlation_with_ties_sharing_a_rank():
    task = task_of("TextClassification")
    answers, labels = answers_of(task, [[1], [2], [2], [100]]), [1.0, 3.0, 2.0, 4.0]

    assert [spec.name for spec in task.outputs] == ["score"]
    assert score(task, "spearman", answers, labels) == pytest.approx(100 * np.sqrt(0.9))
    assert score(task, "pearson", answers, labels) == pytest.approx(
        100 * np.corrcoef([1, 2, 2, 100], labels)[0, 1]
    )


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_an_answer_that_is_not_finite_is_wrong_and_agrees_with_nothing(broken):
    task = task_of("TextClassification", labels=["a", "b"])
    good, bad = answers_of(task, [[5, 0], [broken, broken]])

    assert (task.agreement(good, bad), task.distance(good, bad)) == (0, 1)
    assert score(task, "accuracy", [bad], [0]) == score(task, "macroF1", [bad], [0]) == 0


@pytest.mark.parametrize("name", get_args(TaskName))
def test_the_table_of_tasks_has_each_task_with_its_inputs_answers_and_metrics(name):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = page.partition("## Tasks")[2].partition("|---")[2].partition("\n\n")[0].splitlines()
    (row,) = (n for n, line in enumerate(rows) if line.startswith(f"| `{name}`"))
    text = rows[row] + (rows[row - 1] if "| The same |" in rows[row] else "")
    needed = {"labels": list("abcdef"), "detection": {"layout": "YOLOv8", "score_threshold": 0.25}}
    task = task_of(
        name, **{key: value for key, value in needed.items() if key in task_class(name).model_fields}
    )
    metrics = [metric for kind in (task.metrics, *task.metrics_by_label.values()) for metric in kind]
    names = [*(spec.name for spec in (*task.inputs, *task.outputs)), *metrics]
    assert [word for word in names if f"`{word}`" not in text] == []


def test_multi_label_answers_agree_only_on_the_same_set_of_labels():
    task = task_of("TextClassification", labels=["a", "b"], activation="Sigmoid", multi_label=True)
    both, first, nearly = answers_of(task, [[3, 1], [3, -1], [2, 0.5]])

    assert both.outputs["score"] == pytest.approx(1 / (1 + np.exp(-3)))
    assert (task.agreement(both, first), task.agreement(both, nearly)) == (0, 1)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-PER I-PER O B-LOC", [("PER", 0, 2), ("LOC", 3, 4)]),
        ("B-PER B-PER I-LOC", [("PER", 0, 1), ("PER", 1, 2), ("LOC", 2, 3)]),
        ("I-PER I-PER O I-PER", [("PER", 0, 2), ("PER", 3, 4)]),
        ("B-ORG E-ORG I-ORG S-ORG", [("ORG", 0, 2), ("ORG", 2, 3), ("ORG", 3, 4)]),
        ("NOUN NOUN INTJ", [("NOUN", 0, 1), ("NOUN", 1, 2), ("INTJ", 2, 3)]),
    ],
)
def test_entities_are_read_from_every_tagging_scheme(tags, expected):
    assert entities(tags.split()) == expected


def test_an_entity_counts_only_with_its_exact_span_and_type():
    task = task_of("TokenClassification", labels=["O", "B-PER", "I-PER", "B-LOC"])
    answers = [Answer({}, Tagging(["B-PER", "O", "O", "B-LOC", "B-LOC"], np.ones((5, 4))))]
    labels = [["B-PER", "I-PER", "O", "B-LOC", "O"]]

    scores = {name: score(task, name, answers, labels) for name in task.metrics}

    assert scores == pytest.approx({"f1": 40, "precision": 100 / 3, "recall": 50, "accuracy": 60})


def test_answers_are_compared_as_squad_compares_them():
    task = task_of("QuestionAnswering")
    answers = [Answer({}, Span(text, np.ones((2, 1)))) for text in ("The Denver Broncos!", "in Paris", "")]
    labels = [["Broncos", "denver broncos"], ["Paris, France"], []]

    assert score(task, "exactMatch", answers, labels) == pytest.approx(200 / 3)
    assert score(task, "f1", answers, labels) == pytest.approx(250 / 3)


def test_bare_tensors_are_judged_by_their_worst_output():
    task = create_task(TaskSettings(task="Tensors"), None)
    large = np.full((1, 1000), 100.0)
    reference, answer, broken = (
        task.decode(Encoded({}), {"large": large, "small": np.array([small])})
        for small in ([3.0, 4.0], [3.0, 4.5], [3.0, np.nan])
    )

    assert task.agreement(reference, answer) == pytest.approx(0.9)
    assert task.agreement(reference, broken) == 0


def test_answers_to_texts_of_different_lengths_are_compared_where_both_have_words():
    tagger, embedder = task_of("TokenClassification", labels=["O", "B-PER"]), task_of("Embedding")
    short, alike, unlike = (
        Answer({}, Tagging([], np.eye(2)[tags])) for tags in ([0, 1], [0, 1, 1], [0, 0, 1])
    )
    single, pair = Answer({}, np.eye(2)[:1]), Answer({}, np.eye(2))

    assert (tagger.distance(short, alike), tagger.distance(short, unlike)) == (0, 1)
    assert embedder.distance(single, pair) == 0
