from prometheus_client.parser import text_string_to_metric_families

from quantfleet_operator.control.cache import Cache
from quantfleet_operator.control.metrics_page import MetricsPage
from quantfleet_operator.kube.kinds import MODEL


def model(name, **status):
    metadata = {"namespace": "team", "name": name, "uid": name, "resourceVersion": "1"}
    return Cache(lambda _: None).put(MODEL, {"metadata": metadata, "status": status})


def samples(page):
    families = text_string_to_metric_families(page.decode())
    found = [s for family in families for s in family.samples if s.name.startswith("quantfleet_model_")]
    return [(s.name.removeprefix("quantfleet_model_"), s.labels, s.value) for s in found]


def test_any_text_in_a_status_leaves_the_page_readable():
    odd = 'a"b\\n\nc'
    gate = {"metric": odd, "float": 91, "quantized": 90.5}
    entry = model("a.b", conditions=[{"type": "Ready", "reason": odd}], gate=gate, replicas=2)
    who = {"namespace": "team", "model": "a.b"}
    assert samples(MetricsPage().render([entry])) == [
        ("status", {**who, "phase": "Pending", "reason": odd}, 1),
        ("replicas", who, 2),
        ("ready_replicas", who, 0),
        ("gate_score_percent", {**who, "metric": odd, "precision": "float"}, 91),
        ("gate_score_percent", {**who, "metric": odd, "precision": "quantized"}, 90.5),
    ]


def test_the_next_scrape_shows_a_change_and_forgets_a_deleted_resource():
    page, steady = MetricsPage(), model("steady", replicas=1)
    page.render([steady, model("scaled", replicas=1), model("deleted", replicas=1)])
    found = samples(page.render([steady, model("scaled", replicas=5)]))
    assert [(labels["model"], value) for name, labels, value in found if name == "replicas"] == [
        ("steady", 1),
        ("scaled", 5),
    ]
