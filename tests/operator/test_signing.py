"""When the sign stage runs, and who gets the key."""

import json

import pytest
from pydantic import ValidationError

from benchmarks.operator.kubelet import digest_of, summary
from quantfleet_api.failures import Cause
from quantfleet_api.spec.server import Server
from quantfleet_operator.control.announcements import notices_for
from quantfleet_runtime.serving import pod
from tests.support.build_world import BuildWorld

SIGNING = {"signing_secret": "signing-key", "trusted_keys": ["a public key"]}
FROM_THE_SECRET = [{"name": "K", "valueFrom": {"secretKeyRef": {"name": "signing-key", "key": "cosign.key"}}}]


def gated(settings=None, **spec):
    world = BuildWorld(settings=settings, **spec)
    for _ in range(3):
        world.succeed()
    return world


def change(world, **settings):
    world.settings = world.settings.model_copy(update=settings)
    return world.step()


def request_of(job):
    return json.loads(job["spec"]["template"]["spec"]["containers"][0]["env"][-1]["value"])


def test_nothing_rolls_out_before_it_is_signed_and_only_that_job_has_the_key():
    world = gated(SIGNING)
    assert (world.verdict.phase, world.serves()) == ("Signing", False)
    assert request_of(world.job)["inputs"] == {"quantize": world.status["report"]}
    assert [v["name"] for v in world.job["spec"]["template"]["spec"]["volumes"]][2:] == ["secret-0"]
    ledger, status = world.ledger, world.status
    world.succeed()
    assert world.serves()
    assert "GatePassed" not in [n.reason for n in notices_for(world.desired, world.verdict, status, ledger)]
    holders = ["signing-key" in json.dumps(job) for job in world.created]
    assert (world.stages[-1], holders) == ("sign", [False, False, False, True])
    served = json.dumps(world.desired.serving.objects)
    assert ("signing-key" in served, "a public key" in served) == (False, True)


def test_a_server_image_from_before_signatures_cannot_start_with_trusted_keys(monkeypatch):
    world = gated({"trusted_keys": ["a public key"]})
    (deployment,) = (obj for obj in world.desired.serving.objects if obj["kind"] == "Deployment")
    for variable in deployment["spec"]["template"]["spec"]["containers"][0]["env"][:1]:
        monkeypatch.setenv(variable["name"], variable["value"])
    monkeypatch.setattr(pod, "log_as_json", lambda **_: None)
    config, _ = pod.read_config()
    assert config.trusted_keys == ["a public key"]
    with pytest.raises(ValidationError, match="verifySignatures"):
        Server.model_validate(config.server)  # As such an image does.


def test_with_no_keys_a_job_and_a_server_are_as_they_always_were():
    world = gated()
    text = json.dumps([world.created, world.desired.serving.objects])
    assert (world.serves(), "trustedKeys" in text, "signing" in text) == (True, False, False)


def test_a_new_key_signs_what_is_built_without_building_it_again():
    world = gated()
    for secret in ("first", "second"):
        assert change(world, signing_secret=secret).phase == "Signing"
        assert world.serves()
        world.succeed()
        assert request_of(world.job)["signingSecret"] == secret
    world.step(60)
    assert world.stages[3:] == ["sign", "sign"]


def test_a_job_that_ran_with_the_last_key_does_not_count_for_this_one():
    world = gated(SIGNING)
    change(world, signing_secret="next")
    assert world.succeed().phase == "Signing"
    assert request_of(world.job)["signingSecret"] == "next"


@pytest.mark.parametrize("cure", ["retry", "time", "no signing"])
def test_a_failure_to_sign_keeps_the_verdict_and_rolls_nothing_out(cure):
    world = gated(SIGNING)
    cause = Cause.STORE_UNAVAILABLE if cure == "time" else Cause.SIGNING_FAILED
    assert (world.report(cause=cause, message="no").reason, world.serves()) == (cause.value, False)
    if cure == "no signing":
        change(world, signing_secret=None)
    else:
        world.annotations.update({"quantfleet.dev/retry": "1"} if cure == "retry" else {})
        world.step(60)
        world.succeed()
    assert (world.serves(), set(world.stages[3:])) == (True, {"sign"})


def test_a_failed_gate_starts_no_signing():
    world = BuildWorld(settings=SIGNING)
    world.succeed()
    world.succeed()
    world.report(cause=Cause.GATE_FAILED, digest=digest_of(9), summary=summary())
    assert (world.verdict.reason, world.stages[-1], world.serves()) == ("GateFailed", "quantize", False)


def test_an_import_is_verified_and_never_signed():
    world = BuildWorld(settings=SIGNING, suspend=True)
    world.spec.clear()
    world.spec.update(target="CPU", artifact={"uri": f"oci://host/model@{digest_of(1)}"})
    world.step()
    world.succeed()
    assert (world.stages, world.serves()) == (["import"], True)
    assert request_of(world.job)["trustedKeys"] == ["a public key"]


@pytest.mark.parametrize(
    ("spec", "place"),
    [
        ({"jobs": {"env": FROM_THE_SECRET}}, "jobs.env"),
        ({"serving": {"env": FROM_THE_SECRET}}, "serving.env"),
        ({"jobs": {"volumes": [{"mountPath": "/key", "secretName": "signing-key"}]}}, "jobs.volumes"),
        ({"serving": {"volumes": [{"mountPath": "/key", "secretName": "signing-key"}]}}, "serving.volumes"),
        ({"model": {"uri": "s3://models/m", "secretRef": {"name": "signing-key"}}}, "a source"),
        (
            {"serving": {"server": {"tokenSecretRef": {"name": "signing-key", "allKeys": True}}}},
            "serving.server.tokenSecretRef",
        ),
    ],
)
def test_a_spec_that_names_the_key_gets_no_pod(spec, place):
    world = BuildWorld(settings=SIGNING, **spec)
    assert (world.verdict.reason, world.created) == ("InvalidSpec", [])
    assert world.verdict.message.startswith(f"{place} names the Secret signing-key")
