from prometheus_client.parser import text_string_to_metric_families

from quantfleet_operator import metrics


def test_any_text_in_a_status_leaves_the_page_readable():
    odd = 'a"b\\n\nc'
    status = {
        "conditions": [{"type": "Ready", "reason": odd}],
        "gate": {"metric": odd, "float": 91, "quantized": 90.5},
        "replicas": 2,
    }
    page = metrics.page([{"metadata": {"namespace": "team", "name": "a.b"}, "status": status}])
    samples = [s for family in text_string_to_metric_families(page.decode()) for s in family.samples]
    who = {"namespace": "team", "model": "a.b"}
    assert [(s.name.removeprefix("quantfleet_model_"), s.labels, s.value) for s in samples[-5:]] == [
        ("status", {**who, "phase": "Pending", "reason": odd}, 1),
        ("replicas", who, 2),
        ("ready_replicas", who, 0),
        ("gate_score_percent", {**who, "metric": odd, "precision": "float"}, 91),
        ("gate_score_percent", {**who, "metric": odd, "precision": "quantized"}, 90.5),
    ]
