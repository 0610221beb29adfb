"""`store.caBundle`, from the chart to the pods."""

import pytest

from quantfleet_api.jobs import STORE_CA_VARIABLE
from tests.chart.test_rendering import rendered, settings_in, template
from tests.support.build_world import BuildWorld

CA = "-----BEGIN CERTIFICATE-----\nMIIBszCCAVmgAwIBAgIU\nQ2VydGlmaWNhdGU+/w==\n-----END CERTIFICATE-----"
URL = "oci://corp.test/models"


def pods(settings):
    """Of each Job, and then of the server."""
    world = BuildWorld(settings=settings)
    while not world.serves():
        world.succeed()
    workloads = [obj for obj in world.desired.serving.objects if obj["kind"] == "Deployment"]
    return [obj["spec"]["template"]["spec"] for obj in (*world.created, *workloads)]


def authorities(pod):
    return [entry["value"] for entry in pod["containers"][0]["env"] if entry["name"] == STORE_CA_VARIABLE]


def test_the_certificates_reach_every_job_and_server_however_they_were_saved(tmp_path):
    saved = "\ufeff# Our root\r\n" + CA.replace("\n", " \r\n") + f"\n\nsubject=issuing\n{CA}\n"
    settings = settings_in(rendered({"store": {"url": URL, "caBundle": saved}}), tmp_path)
    found = [authorities(pod) for pod in pods({"store_ca_bundle": settings.store_ca_bundle})]
    assert found == [[f"{CA}\n{CA}"]] * 4


def test_without_it_no_pod_has_the_variable(tmp_path):
    # As after `helm upgrade --reuse-values` from a release that had no such value.
    assert settings_in(rendered({"store": {"url": URL, "caBundle": None}}), tmp_path).store_ca_bundle is None
    assert [authorities(pod) for pod in pods({})] == [[]] * 4


@pytest.mark.parametrize(
    ("store", "complaint"),
    [
        ({"caBundle": CA}, "only with a store.url"),
        ({"url": URL, "caBundle": "ca.crt"}, "--set-file"),
        ({"url": URL, "caBundle": CA + "\n" + CA.replace("CERTIFICATE", "EC PRIVATE KEY")}, "and no key"),
        ({"url": URL, "caBundle": f"{CA}\n" * 200}, "your own CA alone"),
    ],
    ids=["bundled", "path", "key", "every-ca"],
)
def test_a_bundle_that_cannot_work_is_refused(store, complaint):
    assert complaint in template({"store": store}).stderr
