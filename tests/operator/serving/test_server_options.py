"""TLS and the access log, as the operator sees them."""

import pytest

from quantfleet_api import UNDO_ANNOTATION
from quantfleet_api.server import HTTP_PORT, TLS_FOLDER
from quantfleet_api.spec.root import Spec
from tests.operator.serving.test_pods import config_of, pod_of
from tests.operator.serving.test_routes import ROUTE, Routed
from tests.operator.serving.world import serving

TLS = {"tls": {"secretRef": {"name": "certificate"}}}
BOTH = {"tls": {**TLS["tls"], "allowPlaintext": True}}
PLAIN_PORTS, TLS_PORTS = {8080: "http", 8081: "grpc"}, {8443: "https", 8444: "grpcs"}


def service_ports(world, name="resnet"):
    return {port["port"]: port["targetPort"] for port in world.objects["Service", name]["spec"]["ports"]}


def reached(world):
    """The Service's ports that lead to a ready pod. As in Kubernetes, one that lacks the name is skipped."""
    named = {
        p["name"] for pod in world.behind("resnet") for p in pod.template["spec"]["containers"][0]["ports"]
    }
    return {port: name for port, name in service_ports(world).items() if name in named}


@pytest.mark.parametrize("option", [{"accessLog": True}, TLS])
def test_what_a_language_models_server_lacks_is_refused(option):
    spec = {"target": "RNGD", "model": {"uri": "hf://a/b"}, "gate": {"data": {"uri": "hf://datasets/a/b"}}}
    Spec.model_validate(spec)

    with pytest.raises(ValueError, match="a language model's server has neither"):
        Spec.model_validate(spec | {"serving": {"server": option}})


@pytest.mark.parametrize("options", [TLS, BOTH])
def test_a_pod_with_tls_gets_the_pair_and_is_probed_without_it(options):
    pod = pod_of(server=options)
    (container,) = pod["containers"]
    (volume,) = (volume for volume in pod["volumes"] if "secret" in volume)
    assert [item["key"] for item in volume["secret"]["items"]] == ["tls.crt", "tls.key"]
    assert {"name": volume["name"], "mountPath": TLS_FOLDER, "readOnly": True} in container["volumeMounts"]
    numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    assert {numbers[probe["port"]] for probe in probes} == {HTTP_PORT}
    assert config_of(pod)["server"] == options


def test_callers_move_to_tls_and_back_with_their_ports_always_served():
    world = serving(nodes=5)
    for options, in_use, after, url in (
        (BOTH, PLAIN_PORTS, PLAIN_PORTS | TLS_PORTS, "https://resnet.team.svc:8443"),
        (TLS, TLS_PORTS, TLS_PORTS, "https://resnet.team.svc:8443"),
        (BOTH, TLS_PORTS, PLAIN_PORTS | TLS_PORTS, "https://resnet.team.svc:8443"),
        ({}, PLAIN_PORTS, PLAIN_PORTS, "http://resnet.team.svc:8080"),
    ):
        world.serving["server"] = options
        while not (world.run(2).plan.state == "Settled" and world.still()):
            assert in_use.items() <= reached(world).items()
            assert all(page.endswith(":8080/metrics") for page in world.plan.scrape.values())
        assert (service_ports(world), reached(world), world.plan.url) == (after, after, url)


@pytest.mark.parametrize(
    ("before", "after", "ports"),
    [
        ({}, {"server": TLS}, PLAIN_PORTS),
        (TLS, {"server": {}}, TLS_PORTS),
        (TLS, {"server": {}, "service": {"port": 8443}}, TLS_PORTS),
    ],
)
def test_a_failed_change_of_protocol_leaves_the_ports_and_the_url_as_they_were(before, after, ports):
    world = serving(nodes=5, server=before)
    url = world.plan.url
    world.serving.update(after)
    world.deliver("erring-2")
    while not (world.run(2).plan.state == "Failed" and world.still()):
        assert (ports.items() <= reached(world).items(), world.plan.url) == (True, url)
    assert (world.plan.reason, service_ports(world)) == ("ErrorRateIncreased", ports)


def test_a_preview_has_the_protocol_of_its_own_revision():
    world = serving(nodes=5, rollout={"approval": "Manual"})
    world.serving["server"] = TLS
    world.run_until(lambda: world.plan.reason == "AwaitingApproval")
    assert (service_ports(world), service_ports(world, "resnet-preview")) == (PLAIN_PORTS, TLS_PORTS)
    assert (world.plan.url[:5], world.plan.preview_url) == ("http:", "https://resnet-preview.team.svc:8443")


def test_a_route_needs_plaintext():
    world = Routed()
    created, world.serving["server"] = world.created, TLS
    assert (world.run(60).plan.reason, world.created) == ("InvalidSpec", created)
    assert "Set serving.server.tls.allowPlaintext" in world.plan.message
    world.serving["server"] = BOTH
    world.settle()
    (rule,) = world.routes["HTTPRoute"]["spec"]["rules"]
    assert ([backend["port"] for backend in rule["backendRefs"]], world.plan.state) == ([8080], "Settled")


def test_an_undo_does_not_cut_a_route_off():
    world = serving(server=TLS)
    first = world.plan.serving.name
    world.serving.update(server=BOTH, route=ROUTE)
    world.settle()
    world.metadata["annotations"][UNDO_ANNOTATION] = first
    assert world.run(60).plan.serving.name != first
    assert "its pods take only TLS" in world.notices[-1].message


def test_the_services_own_port_numbers_are_for_plaintext():
    world = serving(server=TLS, service={"port": 443})
    assert any("TLS is on the ports 8443 and 8444" in warning for warning in world.plan.warnings)
    world.serving.update(server=BOTH, service={"port": 8443})
    assert (world.run(10).plan.reason, service_ports(world)) == ("InvalidSpec", TLS_PORTS)
