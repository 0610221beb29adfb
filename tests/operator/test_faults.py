"""Faults of the control plane and of the operator. No node is needed, and stopping an API server is rude
to any other test, so these have a cluster of their own."""

import os
import shutil
import signal
import time

import pytest

from benchmarks.operator.kubelet import RUNNING, SUCCEED
from benchmarks.operator.process import Operator
from hack.host import wait_for
from hack.testbed.network import GATEWAY
from quantfleet_operator.kube.kinds import BUDGET, DEPLOYMENT, MODEL, POD, SERVICE
from tests.support.cable import Cable
from tests.support.operator_rig import running_rig, settle

pytestmark = pytest.mark.faults

BUILD = ["prepare", "calibrate", "quantize"]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with running_rig(tmp_path_factory.mktemp("faults")) as rig:
        yield rig


@pytest.fixture
def team(rig):
    """A namespace with a serving model, which no fault may cost its pod."""
    team = rig.tenant()
    team.create()
    team.until("Serving")

    def servers():
        query = "labelSelector=app.kubernetes.io/component=server,quantfleet.dev/model=model"
        return [pod["metadata"]["uid"] for pod in rig.api.items(POD, team.namespace, query)]

    before = servers()
    assert len(before) == 1
    yield team
    assert servers() == before


@pytest.fixture
def cabled(rig, tmp_path):
    """The leader, alone and behind a cable."""
    with rig.instance.network():
        cable = Cable(GATEWAY, 6443)
    operator = Operator(rig.instance, tmp_path / "cabled")
    operator.kubeconfig.write_text(operator.kubeconfig.read_text().replace(":6443", f":{cable.port}"))
    rig.operator.stop()
    operator.start()
    settle(operator)
    yield operator, cable
    operator.stop()
    cable.close()
    rig.operator.stop()
    rig.operator.start()


def leads(operator):
    return operator.metric("quantfleet_operator_leader") == 1


def seconds_until(what, check, timeout):
    start = time.monotonic()
    wait_for(what, check, timeout, 0.2)
    print(f"{what}: {time.monotonic() - start:.1f} s")


def test_a_frozen_api_server_fails_the_probe_and_work_goes_on_after_the_thaw(rig, team):
    server = rig.instance.pid_of("kube-apiserver")
    os.kill(server, signal.SIGSTOP)
    try:
        seconds_until("the probe to fail", lambda: not rig.operator.probe("/readyz"), 30)
        assert rig.operator.probe("/healthz")
    finally:
        os.kill(server, signal.SIGCONT)
    rig.api.delete(BUDGET, team.namespace, "model")
    seconds_until("the repair", lambda: team.items(BUDGET), 60)
    assert rig.operator.probe("/readyz")


@pytest.mark.parametrize("outage", ["refused", "silent"])
def test_an_operator_that_starts_in_an_outage_stays_alive_and_works_afterwards(rig, team, cabled, outage):
    operator, cable = cabled
    operator.stop()
    cable.refuse() if outage == "refused" else cable.cut()
    operator.launch()
    wait_for("it to say why it waits", lambda: "the API server did not answer" in operator.log.read_text())
    assert (operator.probe("/healthz"), operator.probe("/readyz")) == (True, False)
    assert operator.stop() == 0
    operator.launch()
    wait_for("the liveness probe", lambda: operator.probe("/healthz"))
    rig.api.delete(BUDGET, team.namespace, "model")
    cable.mend()
    seconds_until("the repair", lambda: team.items(BUDGET), 60)
    assert "InvalidSpec" not in operator.log.read_text()


def test_a_child_deleted_while_the_watch_was_down_is_noticed(rig, team, cabled):
    operator, cable = cabled
    cable.cut()
    rig.api.delete(SERVICE, team.namespace, "model")
    # A restart empties the API server's history, so the deletion is never sent to anyone.
    os.kill(rig.instance.pid_of("kube-apiserver"), signal.SIGKILL)
    wait_for("the API server", lambda: team.get(), 120)
    assert not team.items(SERVICE)
    cable.mend()
    seconds_until("the repair", lambda: team.items(SERVICE), 120)
    assert f"Service {team.namespace}/model was deleted unseen" in operator.log.read_text()
    assert team.runs == BUILD


def test_a_leader_that_is_cut_off_stops_before_the_standby_starts(rig, team, cabled):
    old, cable = cabled
    rig.operator.start()
    assert rig.operator.writes() == {}
    cable.cut()
    written = old.writes()

    def taken_over():
        new_leads = leads(rig.operator)
        assert not (new_leads and leads(old))
        return new_leads

    seconds_until("the takeover", taken_over, 30)
    cable.mend()
    wait_for("the old leader to see again", lambda: old.probe("/readyz"), 90)
    team.create("second")
    team.until("Serving", "second")
    assert (leads(old), old.writes()) == (False, written)


def test_a_killed_leaders_build_is_finished_by_the_standby(rig, team, cabled):
    old, _ = cabled
    rig.operator.start()
    team.script("quantize", RUNNING)
    team.create("second")
    pod = team.pod("quantize", "second")
    old.stop(signal.SIGKILL)
    rig.kubelet.set_state(pod, SUCCEED)
    seconds_until("the takeover", lambda: leads(rig.operator), 30)
    team.until("Serving", "second")
    assert team.runs == BUILD * 2


def test_a_resource_nested_deeper_than_python_reads_does_not_blind_the_operator(rig, team):
    deep = '{"a":' * 2000 + "1" + "}" * 2000
    team.create("deep", suspend=True)
    patch = '{"spec":{"serving":{"affinity":{"podAffinity":' + deep + "}}}}"
    assert team.kubectl("patch", "qm/deep", "--type=merge", f"--patch={patch}").strip().endswith("patched")
    try:
        rig.operator.stop()
        rig.operator.start()
        team.create("second")
        team.until("Serving", "second")
    finally:
        team.kubectl("delete", "qm/deep")


def test_a_pod_killed_at_each_stage_costs_only_that_stage(rig, team):
    for stage in BUILD:
        team.script(stage, RUNNING)
    team.create("second")
    for stage in BUILD:
        rig.api.delete(POD, team.namespace, team.pod(stage, "second")["metadata"]["name"])
        team.until("JobInterrupted", "second")
        assert len(team.items(DEPLOYMENT)) == 1
    team.until("Serving", "second")
    assert team.runs == BUILD + [stage for stage in BUILD for _ in range(2)]


def test_a_control_plane_restored_from_a_backup_is_believed(rig, team, tmp_path):
    data = rig.instance.state / "etcd"
    programs = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
    pids = [rig.instance.pid_of(name) for name in programs]
    os.kill(pids[0], signal.SIGSTOP)
    backup = shutil.copytree(data, tmp_path / "backup")
    os.kill(pids[0], signal.SIGCONT)
    team.create("later")
    team.until("Serving", "later")

    os.kill(pids[0], signal.SIGSTOP)
    shutil.rmtree(data)
    shutil.copytree(backup, data)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert len(wait_for("the API server", lambda: team.items(MODEL), 120)) == 1
    rig.api.delete(BUDGET, team.namespace, "model")
    seconds_until("the repair", lambda: team.items(BUDGET), 120)
    assert rig.operator.metric("quantfleet_model_status", namespace=team.namespace) == 1
