import json

import pytest

from benchmarks.operator.kubelet import digest_of, request_of, summary
from quantfleet_api import REBUILD_ANNOTATION, RETRY_ANNOTATION
from quantfleet_api.devices import REVISION_LABEL
from quantfleet_api.failures import Cause
from quantfleet_api.jobs import StageResult
from tests.support.build_world import BuildWorld
from tests.support.operator_rig import holding

DIGEST = digest_of("artifact")


def at_the_gate(**spec):
    world = BuildWorld(**spec)
    world.succeed()
    world.succeed()
    return world


def built(**spec):
    world = at_the_gate(**spec)
    world.succeed()
    return world


def test_each_stage_gets_the_earlier_digests_and_the_store_keeps_them_until_the_end():
    world = at_the_gate()
    inputs = {"prepare": digest_of(1), "calibrate": digest_of(2)}
    assert request_of(world.job["spec"]["template"])["inputs"] == inputs
    assert world.status["keptDigests"] == sorted(inputs.values())
    assert not world.serves()
    world.succeed()
    assert world.serves()
    assert world.status["keptDigests"] == [digest_of(3)]


@pytest.mark.parametrize(
    ("code", "result"),
    [
        (1, {"cause": Cause.GATE_FAILED, "digest": DIGEST, "summary": summary(passed=False)}),
        (0, {"digest": DIGEST, "summary": summary(passed=False)}),
        (0, {"cause": Cause.GATE_FAILED, "digest": DIGEST, "summary": summary()}),
        (1, {"cause": Cause.COMPILE_FAILED, "digest": DIGEST, "summary": summary()}),
        (137, {"digest": DIGEST, "summary": summary()}),
        (0, {"digest": DIGEST}),
        (0, {"summary": summary()}),
        (0, {"digest": "latest", "summary": summary()}),
        (0, {"digest": DIGEST, "summary": summary(), "format_version": 2}),
    ],
)
def test_nothing_but_a_clean_pass_is_served(code, result):
    world = at_the_gate()
    verdict = world.end({"terminated": {"exitCode": code, "message": StageResult(**result).as_json()}})
    assert verdict.troubled
    world.step(1)
    assert not world.serves()


@pytest.mark.parametrize(
    ("code", "later"), [(0, {"digest": DIGEST, "summary": "reshaped"}), (1, {"cause": "SomethingNew"})]
)
def test_a_result_of_a_later_format_is_refused_by_its_version_and_not_retried(code, later):
    message = json.dumps({"formatVersion": 2, **later})
    verdict = at_the_gate().end({"terminated": {"exitCode": code, "message": message}})
    assert (verdict.holds, verdict.reason) == ("Stalled", "UnknownFormat")
    assert "answered in format 2" in verdict.message


def test_a_failed_gate_shows_both_scores_and_only_a_retry_runs_it_again():
    world = at_the_gate()
    world.report(
        cause=Cause.GATE_FAILED, message="fell 21 points", digest=DIGEST, summary=summary(passed=False)
    )
    assert (world.status["gate"]["float"], world.status["gate"]["quantized"]) == (91, 70)
    assert world.status["report"] in world.status["keptDigests"]
    assert holding(world.status) == {"Stalled"}
    world.spec["jobs"] = {"backoffLimit": 5}
    assert world.step(1e6).reason == "GateFailed"
    world.annotations[RETRY_ANNOTATION] = "1"
    world.step()
    assert world.stages == ["prepare", "calibrate", "quantize", "quantize"]


def test_bad_input_waits_for_a_new_retry_value():
    world = BuildWorld()
    world.annotations[RETRY_ANNOTATION] = "1"
    world.report(cause=Cause.INVALID_DATA, message='no column "text"')
    verdict = world.step(1e6)
    assert (verdict.holds, verdict.reason, verdict.message) == ("Stalled", "InvalidData", 'no column "text"')
    del world.annotations[RETRY_ANNOTATION]
    assert world.step().holds == "Stalled"
    world.annotations[RETRY_ANNOTATION] = "2"
    assert world.step().reason == "Preparing"


def test_passing_faults_are_retried_ever_more_slowly_up_to_the_limit():
    world = BuildWorld(jobs={"backoffLimit": 9})
    pauses = []
    while world.report(cause=Cause.STORE_UNAVAILABLE, message="down").holds == "Reconciling":
        pauses.append(world.desired.wake_after)
        assert not world.desired.build.wants_slot
        assert world.step(pauses[-1] - 1).reason == "StoreUnavailable"
        assert world.step(1).reason == "Preparing"
    assert pauses == [10, 20, 40, 80, 160, 320, 640, 900, 900]
    assert "jobs.backoffLimit" in world.verdict.message


def test_an_out_of_memory_kill_names_the_field_and_raising_it_is_enough():
    world = BuildWorld(jobs={"resources": {"limits": {"memory": "1Gi"}}})
    world.succeed()
    verdict = world.end({"terminated": {"exitCode": 137, "reason": "OOMKilled"}})
    assert (verdict.holds, verdict.reason) == ("Stalled", "JobOutOfMemory")
    assert "1Gi of memory; raise jobs.resources.limits.memory" in verdict.message
    world.spec["jobs"]["resources"]["limits"]["memory"] = "4Gi"
    world.step()
    assert world.stages == ["prepare", "calibrate", "calibrate"]


@pytest.mark.parametrize(
    ("ending", "holds", "reason", "words"),
    [
        (
            {"reason": "Evicted", "message": "low on ephemeral-storage"},
            "Reconciling",
            "JobInterrupted",
            "low on",
        ),
        ({"state": {"terminated": {"exitCode": 137}}}, "Reconciling", "JobInterrupted", "killed"),
        ({"state": {"terminated": {"exitCode": 0}}}, "Reconciling", "JobInterrupted", "no result"),
        (
            {"state": {"terminated": {"exitCode": 139, "message": "Segfault"}}},
            "Stalled",
            "JobCrashed",
            "Segfault",
        ),
        ({"why": "DeadlineExceeded"}, "Stalled", "JobDeadlineExceeded", "jobs.activeDeadlineSeconds"),
    ],
)
def test_a_job_that_ends_without_a_word_is_still_explained(ending, holds, reason, words):
    verdict = BuildWorld().end(**ending)
    assert (verdict.holds, verdict.reason) == (holds, reason)
    assert words in verdict.message


def test_a_job_seen_to_end_before_its_pod_is_given_time_and_then_run_again():
    world = BuildWorld()
    assert world.end().reason == "Preparing"
    assert world.step(20).reason == "JobInterrupted"
    world.step(10)
    assert world.stages == ["prepare", "prepare"]


def unschedulable(message):
    return {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}


@pytest.mark.parametrize(
    ("pod", "event", "reason", "words"),
    [
        (
            unschedulable("0/2 nodes: Insufficient memory. preemption: no"),
            None,
            "JobUnschedulable",
            "memory.",
        ),
        (
            unschedulable('0/2: persistentvolumeclaim "data" not found.'),
            None,
            "JobVolumeUnavailable",
            '"data"',
        ),
        (
            {"state": {"waiting": {"reason": "ImagePullBackOff"}}},
            None,
            "JobImageUnavailable",
            "quantfleet-build",
        ),
        (
            {
                "state": {
                    "waiting": {"reason": "CreateContainerConfigError", "message": 'secret "s" not found'}
                }
            },
            None,
            "JobConfigInvalid",
            'secret "s"',
        ),
        ({}, ("FailedMount", 'SetUp failed for "x" : secret "s3" not found'), "JobVolumeUnavailable", '"s3"'),
        ({}, ("FailedCreatePodSandBox", "no IP addresses available"), "JobPodRefused", "no IP addresses"),
        (
            None,
            ("FailedCreate", 'pods "a-b" is forbidden: exceeded quota'),
            "JobPodRefused",
            "pod: exceeded quota",
        ),
    ],
)
def test_a_pod_that_cannot_start_says_why_and_gives_up_its_slot(pod, event, reason, words):
    world = BuildWorld()
    if pod is not None:
        world.set_pod(**pod)
    verdict = world.step(400, warnings=[{"reason": event[0], "message": event[1]}] if event else [])
    assert (verdict.holds, verdict.reason) == ("Reconciling", reason)
    assert words in verdict.message
    assert not world.desired.build.wants_slot


def test_new_options_replace_a_job_that_is_stuck_and_spare_one_that_runs():
    world = BuildWorld(jobs={"nodeSelector": {"pool": "typo"}})
    world.set_pod(**unschedulable("no match"))
    world.spec["jobs"] = {}
    world.step()
    assert (len(world.created), len(world.jobs)) == (2, 1)
    world.set_pod({"running": {}})
    world.spec["jobs"] = {"nodeSelector": {"pool": "big"}}
    world.step()
    assert len(world.created) == 2


def test_a_stage_whose_input_the_store_lost_starts_the_build_over():
    world = at_the_gate()
    world.report(cause=Cause.DIGEST_MISMATCH, message="corrupt")
    world.step(10)
    assert world.stages[-1] == "prepare"


def test_neither_serving_edits_nor_an_upgrade_nor_expired_jobs_rebuild():
    world = built()
    world.jobs.clear()
    world.spec |= {"serving": {"replicas": 3}, "jobs": {"backoffLimit": 1}}
    images = world.settings.images.model_copy(update={"build": "newer"})
    world.settings = world.settings.model_copy(update={"images": images, "simulate_npus": True})
    world.step()
    assert len(world.created) == 3
    world.annotations[REBUILD_ANNOTATION] = "now"
    assert world.step().reason == "Preparing"


def test_what_was_built_for_the_simulation_is_not_served_on_real_npus():
    world = built(target="Warboy", settings={"simulate_npus": True})
    assert world.status["target"] == "Warboy (Simulated)"
    world.settings = world.settings.model_copy(update={"simulate_npus": False})
    assert world.step().reason == "Preparing"


def test_status_says_simulated_for_as_long_as_a_simulated_revision_serves():
    world = built(target="Warboy", settings={"simulate_npus": True})
    world.settings = world.settings.model_copy(update={"simulate_npus": False})
    world.step()
    world.report(cause=Cause.TOOL_MISSING, message="no compiler")
    assert world.serves()
    assert world.status["target"] == "Warboy (Simulated)"
    world.annotations[RETRY_ANNOTATION] = "1"
    world.step()
    for _ in range(3):
        world.succeed()
    assert world.status["target"] == "Warboy"


def test_an_edit_cancels_the_build_in_flight():
    world = BuildWorld()
    world.spec["gate"] = {"maxDropPoints": 2}
    world.step()
    assert list(world.jobs.values()) == world.created[1:]


def test_suspending_lets_the_running_job_finish_and_starts_no_other():
    world = BuildWorld()
    world.spec["suspend"] = True
    assert world.succeed().phase == "Suspended"
    assert holding(world.status) == set()
    assert world.stages == ["prepare"]
    world.spec["suspend"] = False
    world.step()
    assert world.stages == ["prepare", "calibrate"]


@pytest.mark.parametrize("text", [None, "", "{", "[]", '{"formatVersion": 1, "builds": 3}'])
def test_a_lost_or_garbled_ledger_is_recovered_from_the_jobs(text):
    world = built()
    world.ledger = text
    world.step()
    assert world.serves()
    assert len(world.created) == 3


def test_a_ledger_that_the_first_release_wrote_still_spares_the_build():
    world = BuildWorld()
    gate = {"passed": True, "metric": "accuracy", "float": 91, "quantized": 90.5, "samples": 872}
    written = {"task": "TextClassification", "recipe": "static", "gate": {**gate, "scoredOn": "Artifact"}}
    build = {"id": world.desired.build.build.id, "attempt": 0, "digest": DIGEST, "summary": written}
    world.ledger = json.dumps({"formatVersion": 1, "builds": [build], "serving": {}})
    world.step()
    assert world.status["attemptedRevision"]["artifact"] == DIGEST


def test_a_ledger_from_a_later_release_is_left_alone_and_so_is_all_that_serves():
    world = built()
    world.ledger = json.dumps({"formatVersion": 2})
    assert world.step().reason == "UnknownFormat"
    assert (world.desired.ledger, world.desired.serving) == (None, None)
    assert world.status["keptDigests"] == [digest_of(3)]


def test_a_spec_that_got_past_the_api_server_is_blamed_by_field():
    world = built()
    world.spec["calibration"]["samples"] = -1
    verdict = world.step()
    assert (verdict.reason, world.desired.serving) == ("InvalidSpec", None)
    assert "spec.calibration.samples" in verdict.message


def test_available_follows_the_pods_even_when_no_plan_can_be_made():
    world = built()
    world.ledger = json.dumps({"formatVersion": 2})
    pod = {
        "metadata": {"name": "p", "labels": {REVISION_LABEL: "r"}},
        "spec": {"nodeName": "n"},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    }
    world.step(pods=[pod])
    assert holding(world.status) == {"Stalled", "Available"}
    world.step(pods=[])
    assert holding(world.status) == {"Stalled"}


def test_time_alone_changes_no_status():
    world = BuildWorld()
    before = world.status
    world.step(1000)
    assert world.status == before
