"""What a server says of its inputs and answers, and the alert that follows from it."""

import io
import json
import re
import subprocess
from collections import Counter
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import requests
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from hack.host import ROOT
from quantfleet_api.spec.serving import Analysis
from quantfleet_operator.plan.rollouts import analysis
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER, read_info
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.tasks import create_task, distribution, load_task
from quantfleet_runtime.tasks.base import Encoded
from quantfleet_runtime.tasks.evaluation import answer_all
from quantfleet_runtime.tasks.settings import TaskSettings
from quantfleet_runtime.tasks.signals import Signals
from tests.serving import artifacts
from tests.serving.running import eventually, tensor, tokens
from tests.support.programs import program
from tests.support.registry import free_port

pytestmark = pytest.mark.slow


def with_distribution(artifact, rows):
    task = load_task(artifact / TASK_FOLDER)
    answers = answer_all(
        OnnxEngine(artifact / MODEL), task, map(task.encode, rows), read_info(artifact).execution
    )
    distribution.record(artifact, task, answers, map(Sample, rows))
    return artifact


def bins(server, signal, metric="quantfleet_observed_total"):
    samples = (
        s for family in text_string_to_metric_families(server.get("/metrics").text) for s in family.samples
    )
    return {
        s.labels["bin"]: s.value
        for s in samples
        if s.name == metric and s.labels["signal"] == signal and s.value
    }


def test_every_way_in_is_observed_once_for_each_request(start, tmp_path):
    server = start(
        with_distribution(artifacts.words(tmp_path), [{"text": "good film"}] * 3 + [{"text": "bad film"}])
    )
    assert bins(server, "class", "quantfleet_expected_rows") == {"positive": 3, "negative": 1}
    assert bins(server, "class") == {}, "a self-check is no request"
    assert server.post("/predict", json={"text": ["bad film"] * 50}).ok
    assert server.post(json=tokens(2, 3, 5)).ok
    assert server.over_grpc() == "positive"
    assert server.post("/predict", json={"text": "good " * 40}).ok
    assert bins(server, "class") == {"positive": 3, "negative": 1}
    assert bins(server, "confidence") == {"0.9 to 0.99": 3, "0.99 to inf": 1}
    assert bins(server, "tokens") == {"-inf to 2.9997": 1, "2.9997 to 3": 2, "3.0003 to inf": 1}


def test_the_operator_finds_a_shift_in_real_pages_of_an_artifact_with_no_distribution(start, words_artifact):
    server = start(words_artifact)

    def counts_after(text):
        for _ in range(40):
            assert server.post("/predict", json={"text": text}).ok
        return analysis.parse(server.get("/metrics").text)

    first, policy = counts_after("good"), Analysis.model_validate({"maxAnswerShiftPoints": 20})
    second = analysis.baseline({"pod": counts_after("bad")}, {"pod": first}, policy)
    assert analysis.judge(second, first, policy)[0] == "AnswersShifted"
    assert bins(server, "class", "quantfleet_expected_rows") == {}


@pytest.mark.parametrize(
    ("task", "row", "signals"),
    [
        ("TokenClassification", {"text": "good good bad good"}, {"class"}),
        ("QuestionAnswering", {"question": "film", "context": "bad good"}, {"score"}),
        ("Embedding", {"text": "good"}, set()),
    ],
)
def test_each_task_has_the_signals_that_it_can(start, tmp_path, task, row, signals):
    server = start(with_distribution(artifacts.words(tmp_path, task), [row]))
    assert server.post("/predict", json=row).ok
    exported = set(re.findall(r'signal="([^"]+)"', server.get("/metrics").text))
    assert exported == signals | {"tokens", "mean token id"}
    for signal in exported:
        assert bins(server, signal) == bins(server, signal, "quantfleet_expected_rows") != {}
    assert server.post(json=tokens(2, 3)).ok
    eventually(lambda: sum(bins(server, "tokens").values()) == 2)
    assert "could not be observed" not in server.log()


def test_tensors_that_are_out_of_range_land_in_the_outer_bins(start, tmp_path):
    rows = [{"x": np.array([[n, n + 2]], np.float32)} for n in range(20)]
    server = start(with_distribution(artifacts.centred(tmp_path, independent_rows=False), rows))
    for values in ([-50, -48], [3e38, 3e38]):
        assert server.post(json={"inputs": [tensor("x", "FP32", [1, 2], values)]}).ok
    assert bins(server, "x mean") == {"-inf to 0.81": 1, "20.19 to inf": 1}


def test_many_classes_share_a_hundred_bins_that_do_not_depend_on_their_order(tmp_path):
    def observed(labels, named):
        settings = TaskSettings(task="ImageClassification", labels=labels, outputs=["logits"])
        task = create_task(settings, tmp_path)
        signals = Signals(task)
        logits = np.array([[label == named for label in labels]], np.float32)
        assert len(signals.class_bins) <= 101
        return signals.classes(task.decode(Encoded({}), {"logits": logits}))

    labels = [f"breed {n}" for n in range(5000)]
    assert observed(labels, "breed 7") == observed(labels[::-1], "breed 7") != observed(labels, "breed 8")


def pictures(count, seed, light=1.0):
    for colour in np.random.default_rng(seed).integers(60, 256, (count, 3)):
        buffer = io.BytesIO()
        Image.new("RGB", (8, 8), tuple(int(value * light) for value in colour)).save(buffer, "PNG")
        yield buffer.getvalue()


@contextmanager
def prometheus(folder, target):
    """With the chart's rules, which here wait for a second where they would for minutes. Yields a query."""
    rules = (ROOT / "charts/quantfleet/files/alerts.yaml").read_text()
    (folder / "rules.yaml").write_text(re.sub(r"for: \w+", "for: 1s", rules))
    scrape = {"job_name": "servers", "static_configs": [{"targets": [target], "labels": {"namespace": "a"}}]}
    often = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    (folder / "prometheus.yml").write_text(
        json.dumps({"global": often, "rule_files": ["rules.yaml"], "scrape_configs": [scrape]})
    )
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    process = subprocess.Popen([program("prometheus"), *options], cwd=folder, stderr=subprocess.DEVNULL)

    def query(expression):
        assert process.poll() is None
        with requests.Session() as session, suppress(requests.ConnectionError):
            session.trust_env = False
            answer = session.get(f"http://{address}/api/v1/query", params={"query": expression}, timeout=60)
            return answer.json()["data"]["result"] if answer.status_code != 503 else []

    try:
        yield query
    finally:
        process.kill()
        process.wait()


def test_an_alert_fires_in_a_real_prometheus_when_the_pictures_turn_dark(start, tmp_path):
    rows = [{"image": picture} for picture in pictures(300, seed=0)]
    server = start(with_distribution(artifacts.colours(tmp_path / "artifact"), rows))

    def send(images):
        assert Counter(server.post("/predict", data=image).status_code for image in images).keys() == {200}

    with prometheus(tmp_path, server.http) as query:
        eventually(lambda: query("count_over_time(quantfleet_observed_total[1m]) > 1"), 120)
        send(pictures(80, seed=1))
        eventually(lambda: query('quantfleet:drift:ratio{signal="brightness"}'))
        assert query("quantfleet:drift:ratio > 0.1") == []

        send(pictures(170, seed=2, light=0.2))
        firing = eventually(lambda: query('ALERTS{alertname="QuantFleetInputDrift",alertstate="firing"}'))
        assert [(a["metric"]["model"], a["metric"]["signal"]) for a in firing] == [("model", "brightness")]

        dashboard = json.loads((ROOT / "charts/quantfleet/dashboards/answers.json").read_text())
        for panel in dashboard["panels"]:
            expression = panel["targets"][0]["expr"].replace("$__rate_interval", "10m")
            assert query(re.sub(r"\$\w+", ".*", expression)), panel["title"]


def test_the_routes_of_search_clients_are_observed_too(start, tmp_path):
    server = start(with_distribution(artifacts.words(tmp_path, "Embedding"), [{"text": "good"}]))
    assert server.post("/v1/embeddings", json={"input": ["good", "bad"], "model": "model"}).ok
    assert sum(bins(server, "tokens").values()) == 1
