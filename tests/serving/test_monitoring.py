import json
import re

import promql_parser
import pytest
import yaml

from hack.host import ROOT, run
from quantfleet_api.resource import QuantizedModel
from quantfleet_operator.kube.naming import serving_labels
from tests.operator.serving.test_pods import pod_of
from tests.operator.serving.test_server_options import BOTH, TLS
from tests.support.programs import program


def rendered(*values):
    options = [f"--set={value}" for value in values]
    chart = run(program("helm"), "template", "fleet", ROOT / "charts" / "quantfleet", *options)
    return {item["metadata"]["name"]: item for item in yaml.safe_load_all(chart) if item}


def test_monitoring_is_off_until_asked_for():
    assert not {"fleet-servers", "fleet-dashboards"} & rendered().keys()


@pytest.mark.parametrize(
    ("values", "namespaces"), [([], {"any": True}), (["watchNamespaces={a,b}"], {"matchNames": ["a", "b"]})]
)
def test_the_pod_monitor_selects_serving_pods(values, namespaces):
    monitor = rendered("monitoring.podMonitor.enabled=true", "monitoring.labels.team=ml", *values)[
        "fleet-servers"
    ]
    model = QuantizedModel.model_validate(yaml.safe_load((ROOT / "examples" / "resnet.yaml").read_text()))
    assert monitor["spec"]["selector"]["matchLabels"].items() <= serving_labels(model).items()
    assert monitor["spec"]["namespaceSelector"] == namespaces
    assert monitor["metadata"]["labels"]["team"] == "ml"
    scraped = {endpoint["port"] for endpoint in monitor["spec"]["podMetricsEndpoints"]}
    for server in ({}, TLS, BOTH):
        ports = pod_of(server=server)["containers"][0]["ports"]
        assert [port["containerPort"] for port in ports if port["name"] in scraped] == [8080]


@pytest.mark.parametrize("name", ["servers.json", "answers.json"])
def test_a_dashboard_asks_valid_questions_of_metrics_that_exist(words, name):
    dashboards = rendered("monitoring.dashboard.enabled=true")["fleet-dashboards"]
    assert dashboards["metadata"]["labels"]["grafana_dashboard"] == "1"
    panels = json.loads(dashboards["data"][name])["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for p in panels for target in p["targets"]]
    exposed = set(re.findall(r"^(?:# TYPE )?(quantfleet_\w+)", words.get("/metrics").text, re.MULTILINE))
    exposed |= set(re.findall(r"record: (\S+)", (ROOT / "charts/quantfleet/files/alerts.yaml").read_text()))
    assert set(re.findall(r"quantfleet[\w:]+", " ".join(queries))) <= exposed
    assert queries
    for query in queries:
        promql_parser.parse(query)
