"""Where `quantfleet predict` goes, and as whom. kubectl is a stand-in; tests/cluster has the real one."""

from contextlib import contextmanager

import pytest

from quantfleet_api.failures import Failure
from quantfleet_cli.cluster.predict import served


class Cluster:
    def __init__(self, ports, pods=(), keys=None):
        service = {"selector": {"app": "m"}, "ports": [{"name": name} for name in ports]}
        self.objects = {"service": {"spec": service}, "pods": {"items": pods}, "secret": {"data": keys}}

    def get(self, kind, *_):
        return self.objects[kind]

    @contextmanager
    def tunnel(self, *arguments):
        self.forwarded = arguments[-2:]
        yield "http://127.0.0.1:1"


def pod(port, ready):
    return {
        "metadata": {"name": port},
        "spec": {"containers": [{"ports": [{"name": port}]}]},
        "status": {"conditions": [{"type": "Ready", "status": str(ready)}]},
    }


def model(**server):
    status = {"url": "http://m.team.svc:8080", "readyReplicas": 1}
    return {"metadata": {"name": "m"}, "spec": {"serving": {"server": server}}, "status": status}


@pytest.mark.parametrize(
    ("ports", "pods", "target", "scheme"),
    [
        (["http"], [], "service/m", "http"),
        (["http", "https"], [pod("https", False), pod("http", True)], "pod/http", "http"),
        (["http", "https"], [pod("http", False), pod("https", True)], "pod/https", "https"),
    ],
)
def test_it_speaks_the_protocol_of_the_pod_that_it_reaches(ports, pods, target, scheme):
    cluster = Cluster(ports, pods)
    with served(cluster, model()) as server:
        assert (cluster.forwarded, server.url) == ((target, f":{scheme}"), f"{scheme}://127.0.0.1:1")


def test_it_borrows_no_callers_token(monkeypatch):
    monkeypatch.delenv("QUANTFLEET_TOKEN", raising=False)
    cluster = Cluster(["http"], keys={"shop": "c2hvcA=="})
    guarded = model(tokenSecretRef={"name": "callers", "allKeys": True})
    with pytest.raises(Failure, match="put yours in QUANTFLEET_TOKEN"), served(cluster, guarded):
        pass
    monkeypatch.setenv("QUANTFLEET_TOKEN", "mine")
    with served(cluster, guarded) as server:
        assert server.headers == {"Authorization": "Bearer mine"}
