"""What a build is judged against, and that no verdict outlives it."""

import json

import pytest

from benchmarks.operator.kubelet import digest_of, request_of, summary
from quantfleet_api import REBUILD_ANNOTATION, UNDO_ANNOTATION
from quantfleet_api.crd import crd
from quantfleet_api.failures import Cause
from quantfleet_api.jobs import Origin
from quantfleet_operator.control.announcements import notices_for
from quantfleet_operator.kube.clock import timestamp_of
from quantfleet_operator.plan.builds.job import BASELINE_ANNOTATION
from tests.support.build_world import BuildWorld

FIRST, SECOND, REPORT = map(digest_of, ("first", "second", "report"))
BUILD = ["prepare", "calibrate", "quantize"]


class World(BuildWorld):
    """With serving pods, which become ready when a test says so."""

    servers = ()

    def step(self, seconds=0, **observed):
        return super().step(seconds, **{"pods": self.servers, **observed})

    @property
    def baseline(self):
        return request_of(self.job["spec"]["template"]).get("baseline")

    @property
    def serving(self):
        return self.status.get("servingRevision", {}).get("artifact")

    @property
    def attempted(self):
        return self.status.get("attemptedRevision", {}).get("artifact")

    def reach_the_gate(self, version):
        self.spec["model"] = {"uri": f"hf://acme/{version}"}
        self.step()
        self.succeed()
        self.succeed()

    def passes(self, digest, **changes):
        return self.report(digest=digest, summary=summary().model_copy(update=changes))

    def refuses(self, message="worse", **changes):
        failed = summary(passed=False).model_copy(update=changes)
        return self.report(cause=Cause.GATE_FAILED, message=message, digest=REPORT, summary=failed)

    def start_servers(self):
        """The operator sees them at the next step."""
        when = timestamp_of(self.now)
        ready = [{"type": "Ready", "status": "True", "lastTransitionTime": when}]
        self.servers = [
            {
                "metadata": {
                    "name": workload["metadata"]["name"],
                    "labels": workload["spec"]["template"]["metadata"]["labels"],
                    "creationTimestamp": when,
                },
                "spec": {"nodeName": "node"},
                "status": {"conditions": ready},
            }
            for workload in self.desired.serving.objects
            if workload["kind"] == "Deployment" and workload["spec"]["replicas"]
        ]

    def roll_out(self):
        for _ in range(20):
            self.start_servers()
            if self.step(60).holds == "Ready":
                return
        raise AssertionError(self.verdict)

    def notices(self, act):
        before, ledger = self.status, self.ledger
        act()
        return notices_for(self.desired, self.verdict, before, ledger)


def first_is_starting(**gate):
    world = World(model={"uri": "hf://acme/v1"}, gate=gate)
    world.reach_the_gate("v1")
    assert world.baseline is None
    world.passes(FIRST)
    return world


@pytest.fixture
def world():
    world = first_is_starting(baseline={})
    world.roll_out()
    assert world.serving == FIRST
    return world


def test_only_the_quantize_job_is_told_what_serves(world):
    world.reach_the_gate("v2")
    requests = [request_of(job["spec"]["template"]) for job in world.created[3:]]
    assert [request.get("baseline") for request in requests] == [None, None, FIRST]


def test_the_build_id_does_not_depend_on_what_serves(world):
    world.reach_the_gate("v2")
    fresh = World(model=world.spec["model"], gate=world.spec["gate"])
    assert fresh.desired.build.build.id == world.desired.build.build.id


def test_a_revision_that_takes_over_is_not_judged_against_itself(world):
    world.reach_the_gate("v2")
    world.passes(SECOND)
    world.roll_out()
    assert (world.serving, world.stages) == (SECOND, BUILD * 2)


def test_going_back_to_a_revision_that_served_runs_no_job(world):
    world.reach_the_gate("v2")
    world.passes(SECOND)
    world.roll_out()
    world.spec["model"] = {"uri": "hf://acme/v1"}
    world.step()
    world.roll_out()
    assert (world.serving, world.stages) == (FIRST, BUILD * 2)


def test_after_a_rollback_each_revision_shows_its_own_scores_and_source(world):
    world.reach_the_gate("v2")
    gate = summary().gate.model_copy(update={"float_score": 95, "quantized": 94})
    world.passes(SECOND, gate=gate, origin=Origin.of("hf://acme/v2", "c0ffee"))
    for _ in range(12):
        verdict = world.step(60)
    status = world.status
    assert (verdict.reason, status["gate"]["quantized"]) == ("DeadlineExceeded", 94)
    assert [status[key]["gate"]["quantized"] for key in ("servingRevision", "attemptedRevision")] == [
        90.5,
        94,
    ]
    assert [(e["outcome"], e["gate"]["quantized"], e["source"]) for e in status["history"]] == [
        ("RolledBack", 94, {"uri": "hf://acme/v2", "commit": "c0ffee"}),
        ("Serving", 90.5, {"uri": "hf://acme/v1"}),
    ]
    columns = {c["name"]: c["jsonPath"] for c in crd()["spec"]["versions"][0]["additionalPrinterColumns"]}
    assert columns["Quantized"] == ".status.servingRevision.gate.quantized"


def test_an_undo_shows_in_status_though_a_later_build_has_failed(world):
    first = world.status["servingRevision"]["name"]
    world.reach_the_gate("v2")
    world.passes(SECOND)
    world.roll_out()
    world.reach_the_gate("v3")
    world.refuses()
    assert FIRST in world.status["keptDigests"]
    world.annotations[UNDO_ANNOTATION] = first
    for _ in range(5):
        world.start_servers()
        verdict = world.step(5)
    assert (verdict.holds, verdict.reason, world.serving) == ("Stalled", "Undone", FIRST)


def test_going_back_after_a_rebuild_lets_the_job_find_the_earlier_artifact(world):
    world.annotations[REBUILD_ANNOTATION] = "now"
    world.reach_the_gate("v2")
    world.passes(SECOND)
    world.roll_out()
    world.reach_the_gate("v1")
    assert (world.baseline, request_of(world.job["spec"]["template"])["servedBefore"]) == (SECOND, [FIRST])
    world.passes(FIRST)
    assert world.attempted == FIRST


def test_a_rebuild_that_gives_the_serving_artifact_starts_no_rollout(world):
    revision = world.status["servingRevision"]
    world.annotations[REBUILD_ANNOTATION] = "now"
    world.reach_the_gate("v1")
    assert world.passes(FIRST).holds == "Ready"
    assert (world.status["servingRevision"], world.stages) == (revision, BUILD * 2)


@pytest.mark.parametrize("gate", [{"baseline": {}}, {}])
@pytest.mark.parametrize("seen_first", [True, False], ids=["earlier", "with the verdict"])
def test_a_pass_is_judged_again_if_a_revision_began_to_serve_while_its_job_ran(gate, seen_first):
    world = first_is_starting(**gate)
    world.reach_the_gate("v2")
    assert world.baseline is None
    world.start_servers()
    if seen_first:
        world.step()
    world.passes(SECOND)
    assert (world.serving, world.attempted) == (FIRST, None)
    assert (world.stages, world.baseline) == ([*BUILD * 2, "quantize"], FIRST)
    assert SECOND not in json.dumps(world.desired.serving.objects)
    world.passes(SECOND)
    assert world.attempted == SECOND


def test_a_pass_that_waited_in_the_ledger_is_judged_again_too():
    world = first_is_starting(baseline={})
    world.reach_the_gate("v2")
    world.spec["suspend"] = True
    world.passes(SECOND)
    world.start_servers()
    world.spec["suspend"] = False
    world.step()
    assert (world.serving, world.attempted) == (FIRST, None)
    world.succeed()
    world.succeed()
    assert world.baseline == FIRST


def test_a_refusal_holds_while_its_baseline_serves_and_no_longer(world):
    world.reach_the_gate("v2")
    world.refuses()
    assert (world.step(1e6).reason, world.serving, world.stages) == ("GateFailed", FIRST, BUILD * 2)
    world.ledger = json.dumps(json.loads(world.ledger) | {"serving": {}})  # With its workloads gone too.
    world.servers = ()
    world.step()
    assert (world.stages, world.baseline) == ([*BUILD * 2, "quantize"], None)


def test_a_failure_that_no_comparison_caused_is_not_repeated():
    world = first_is_starting(baseline={})
    world.reach_the_gate("v2")
    world.refuses()
    world.start_servers()
    world.step()
    assert (world.step().reason, world.serving, world.stages) == ("GateFailed", FIRST, BUILD * 2)


def test_the_store_keeps_a_running_jobs_baseline_even_if_it_no_longer_serves(world):
    world.reach_the_gate("v2")
    world.ledger = json.dumps(json.loads(world.ledger) | {"serving": {}})
    world.servers = ()
    world.step()
    assert FIRST in world.status["keptDigests"]
    world.passes(SECOND)
    assert FIRST not in world.status["keptDigests"]


def test_a_job_of_the_first_release_keeps_its_verdict(world):
    world.reach_the_gate("v2")
    del world.job["metadata"]["annotations"][BASELINE_ANNOTATION]
    world.passes(SECOND)
    assert "baseline" not in json.loads(world.ledger)["builds"][-1]
    world.roll_out()
    assert (world.serving, world.stages) == (SECOND, BUILD * 2)


def test_warnings_reach_status_and_a_warning_event(world):
    assert "warnings" not in world.status
    world.reach_the_gate("v2")
    notices = world.notices(lambda: world.passes(SECOND, warnings=["it is worse"]))
    assert [(n.reason, n.message) for n in notices if n.warning] == [("BuildWarning", "it is worse")]
    world.roll_out()
    assert world.status["warnings"] == ["it is worse"]


@pytest.mark.parametrize("message", ["it is worse", "long " * 600])
def test_advice_reaches_the_condition_and_the_event_whole(world, message):
    world.reach_the_gate("v2")
    (notice,) = world.notices(lambda: world.refuses(message, advice="Try per-channel weights."))
    assert world.status["advice"] == "Try per-channel weights."
    assert world.verdict.message.startswith(message[:500])
    assert world.verdict.message.endswith("Try per-channel weights.")
    assert notice.message[:1024] == world.verdict.message
