"""TLS turned on for a model that is serving, with a token for each caller."""

import pytest
import requests

from hack.host import wait_for
from tests.support.cluster import quantfleet, tiny_model
from tests.support.tls import server_context

pytestmark = pytest.mark.cluster


@pytest.mark.faults
@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_tls_gets_ports_of_its_own_and_a_bad_certificate_stops_nothing(cluster, tmp_path):
    server_context(tmp_path)
    certificate, key, other_key = (tmp_path / name for name in ("tls.crt", "tls.key", "ca.key"))
    cluster.kubectl("create", "secret", "tls", "good", f"--cert={certificate}", f"--key={key}")
    files = (f"--from-file=tls.crt={certificate}", f"--from-file=tls.key={other_key}")
    cluster.kubectl("create", "secret", "generic", "bad", *files)
    cluster.kubectl("create", "secret", "generic", "callers", "--from-literal=shop=hunter2")

    def apply(**server):
        cluster.apply(tiny_model("words", serving={"rollout": {"pauseSeconds": 0}, "server": server}))

    apply()
    cluster.wait_ready("words")
    with cluster.traffic("words", "good") as traffic:
        apply(tls={"secretRef": {"name": "bad"}})
        assert "key values mismatch" in str(cluster.wait_stalled("words")["status"]["conditions"])
    assert traffic.failures == []

    callers = {"name": "callers", "allKeys": True}
    apply(tls={"secretRef": {"name": "good"}}, tokenSecretRef=callers, accessLog=True)
    assert cluster.wait_ready("words")["status"]["url"].startswith("https://")
    wait_for("the plain ports to go", lambda: len(cluster.get("service", "words")["spec"]["ports"]) == 2)
    url = cluster.service_url("words").replace("http:", "https:") + "/predict"

    def answered():
        try:  # The certificate is for loopback.
            headers = {"Authorization": "Bearer hunter2"}
            return cluster.request("POST", url, json={"text": "good"}, headers=headers, verify=False).ok
        except requests.ConnectionError:
            return False

    wait_for("an answer over TLS", answered, timeout=30)
    assert "LABEL" in quantfleet(cluster, "predict", "words", "--text=good", QUANTFLEET_TOKEN="hunter2")
    assert '"caller": "shop"' in cluster.kubectl("logs", "-l", "app.kubernetes.io/component=server")
