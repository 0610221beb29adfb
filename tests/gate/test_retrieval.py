"""The gate on queries and their passages, with answers that a test writes out."""

import numpy as np
import pytest
import pytrec_eval

from quantfleet_api.failures import Failure
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.criterion import check_gate
from quantfleet_runtime.gate.old_index import judge_old_index
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.gate.scoring import Scored
from quantfleet_runtime.gate.validity import require_sound_reference
from quantfleet_runtime.tasks import create_task
from quantfleet_runtime.tasks.base import Answer
from quantfleet_runtime.tasks.settings import EmbeddingSettings, TaskSettings
from tests.support.answers import judged

EMBEDDING, RERANKING = (create_task(TaskSettings(task=name), None) for name in ("Embedding", "Reranking"))
TREC = {"ndcg": "ndcg_cut_10", "recall": "recall_10", "mrr": "recip_rank"}


def assert_equal_to_trec_eval(task, answers, labels, scores):
    """`scores` has each query's score for each passage that it meets."""
    qrels = {
        str(row): {name: int(grade) for name, grade in label.items()} for row, label in enumerate(labels)
    }
    evaluator = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.10", "recip_rank"})
    results = evaluator.evaluate({str(row): run for row, run in enumerate(scores)})
    for name, metric in task.metrics_for(labels[0]).items():
        expected = np.array([results[str(row)][TREC[name]] for row in range(len(labels))])
        # trec_eval's reciprocal rank has no cut-off.
        expected[(expected < 0.1) & (name == "mrr")] = 0
        rows = metric.rows(answers, labels)
        assert rows.ravel() == pytest.approx(expected)
        assert 0 < metric.score(rows) == pytest.approx(100 * expected.mean())


def graded(random, passages, most):
    chosen = random.choice(passages, random.integers(1, most), replace=False)
    return {f"d{n}": float(random.integers(place == 0, 4)) for place, n in enumerate(chosen)}


@pytest.mark.parametrize("dot_product", [False, True])
def test_an_embeddings_metrics_equal_trec_evals(dot_product):
    random = np.random.default_rng(0)
    task = create_task(
        TaskSettings(task="Embedding", embedding=EmbeddingSettings(dot_product=dot_product)), None
    )
    # Small whole numbers give a dot product many exact ties.
    vectors = random.integers(-2, 3, (360, 4)) if dot_product else random.normal(size=(360, 4))
    passages, queries = np.split(vectors.astype(np.float32), [60])
    labels = [graded(random, 60, 25) for _ in queries]
    answers = [
        Answer({}, np.stack([query, *(passages[int(name[1:])] for name in label)]))
        for query, label in zip(queries, labels, strict=True)
    ]
    index = passages if dot_product else passages / np.linalg.norm(passages, axis=1, keepdims=True)
    scores = [{f"d{n}": float(score) for n, score in enumerate(index @ query)} for query in queries]
    assert_equal_to_trec_eval(task, answers, labels, scores)


def test_a_rerankers_metrics_equal_trec_evals():
    random = np.random.default_rng(0)
    labels = [graded(random, 60, 40) for _ in range(200)]
    scores = [{name: float(random.integers(6)) for name in label} for label in labels]
    answers = [Answer({}, np.array(list(run.values()), np.float32)) for run in scores]
    assert_equal_to_trec_eval(RERANKING, answers, labels, scores)


ROWS = 200
LABELS = [{f"d{row}": 1.0} for row in range(ROWS)]
PASSAGES = np.random.default_rng(0).normal(size=(ROWS, 16)).astype(np.float32)


def searching(lost=0, turn=None):
    """A query is its passage, but the first `lost` are the next one. `turn` maps all vectors."""
    queries = np.concatenate([PASSAGES[1 : lost + 1], PASSAGES[lost:]])
    turn = np.eye(16, dtype=np.float32) if turn is None else turn
    return [Answer({}, np.stack(pair) @ turn) for pair in zip(queries, PASSAGES, strict=True)]


def test_queries_that_lose_their_passage_fail_the_gate():
    assert judged(EMBEDDING, searching(), searching(2), LABELS)[0].passed
    verdict, _ = judged(EMBEDDING, searching(), searching(5), LABELS)
    assert (verdict.metric, verdict.float_score, verdict.failed_checks) == ("ndcg", 100, ["drop"])
    assert list(verdict.other_metrics) == ["recall", "mrr"]


def test_a_reranker_that_scores_everything_alike_gains_nothing_from_the_order_of_the_data():
    names = np.random.default_rng(0).permutation(16 * ROWS).reshape(ROWS, 16)
    labels = [{f"d{name}": float(place == 0) for place, name in enumerate(row)} for row in names]
    sound, flat = ([Answer({}, np.array([best] + [0] * 15, np.float32))] * ROWS for best in (5, 0))
    verdict, _ = judged(RERANKING, sound, flat, labels)
    assert (verdict.passed, verdict.float_score, verdict.quantized < 40) == (False, 100, True)


@pytest.mark.parametrize(
    ("task", "answers", "metric", "words"),
    [
        (EMBEDDING, searching(ROWS - 1), "ndcg", "columns.text is the query"),
        (RERANKING, [Answer({}, np.ones(1))] * ROWS, "recall", "100 for any order"),
        (EMBEDDING, searching(), "spearman", "cannot score queries with their passages"),
    ],
)
def test_rows_that_could_prove_nothing_give_no_verdict(task, answers, metric, words):
    def check():
        criterion = check_gate(Gate(metric=metric), task, labelled=True, example=LABELS[0])
        require_sound_reference(criterion, Scored(answers), LABELS)

    with pytest.raises(Failure, match=words):
        check()


ROTATION = np.linalg.qr(np.random.default_rng(1).normal(size=(16, 16)))[0].astype(np.float32)


@pytest.mark.parametrize("labels", [LABELS, ()], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize(
    ("turn", "words"),
    [
        (np.eye(16) + 0.01 * ROTATION, "a search index can stay"),
        (ROTATION, "rebuild your search index with this model: in the serving revision's index"),
        (np.eye(16, 12), "12 values, not 16"),
        (3 * np.eye(16), "3.00 times as long"),
    ],
    ids=["close", "rotated", "narrower", "longer"],
)
def test_new_queries_are_searched_in_the_old_index(labels, turn, words):
    criterion = check_gate(Gate(), EMBEDDING, labelled=bool(labels), example=next(iter(labels), None))
    found = judge_old_index(Gate(), criterion, Answered(EMBEDDING, searching(), searching(turn=turn), labels))
    assert words in found.reason
    assert found.rebuild == found.reason.startswith("rebuild")
