"""A resource, its ledger and its Jobs, for driving the pure reconcile with a clock that tests turn."""

from benchmarks.operator.kubelet import digest_of, exited, summary
from quantfleet_api import API_VERSION, KIND
from quantfleet_api.jobs import StageResult
from quantfleet_operator.kube.clock import timestamp_of
from quantfleet_operator.main import load_settings
from quantfleet_operator.plan.builds.runs import slim_job, slim_job_pod
from quantfleet_operator.plan.conditions import with_verdict
from quantfleet_operator.plan.ledger import LEDGER_KEY
from quantfleet_operator.plan.reconcile import Observed, reconcile
from tests.support.operator_rig import model_spec


class BuildWorld:
    def __init__(self, name="model", settings=None, **spec):
        metadata = {"name": name, "namespace": "team", "uid": "u", "generation": 1, "annotations": {}}
        self.resource = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "status": {}}
        self.spec = self.resource["spec"] = model_spec(**spec)
        self.annotations = metadata["annotations"]
        self.settings = load_settings(None).model_copy(update=settings or {})
        self.now = 1_800_000_000.0
        self.ledger = None
        self.jobs, self.pods = {}, {}
        self.created = []
        self.step()

    @property
    def job(self):
        return self.created[-1]

    @property
    def stages(self):
        return [job["metadata"]["labels"]["quantfleet.dev/stage"] for job in self.created]

    @property
    def status(self):
        return self.resource["status"]

    def step(self, seconds=0, **observed):
        self.now += seconds
        jobs = [slim_job(job) for job in self.jobs.values()]
        pods = [slim_job_pod(pod) for pod in self.pods.values()]
        seen = Observed(self.resource, self.now, self.ledger, jobs, pods, **observed)
        self.desired = desired = reconcile(seen, self.settings)
        self.verdict = desired.verdict
        self.resource["status"] = with_verdict(desired.facts, desired.verdict, self.resource, self.now)
        self.ledger = desired.ledger["data"][LEDGER_KEY] if desired.ledger else self.ledger
        for name in desired.delete_jobs:
            del self.jobs[name]
        if job := desired.build and desired.build.create:
            assert job["metadata"]["name"] not in self.jobs
            job["metadata"] |= {
                "uid": f"job-{len(self.created)}",
                "creationTimestamp": timestamp_of(self.now),
            }
            self.jobs[job["metadata"]["name"]] = job
            self.created.append(job)
        return desired.verdict

    def set_pod(self, state=None, **status):
        template, uid = self.job["spec"]["template"], self.job["metadata"]["uid"]
        if state:
            status["containerStatuses"] = [{"name": self.stages[-1], "state": state}]
        metadata = {
            **template["metadata"],
            "name": uid,
            "uid": f"pod-{uid}",
            "ownerReferences": [{"uid": uid}],
        }
        self.pods[uid] = {"metadata": metadata, "spec": template["spec"], "status": status}

    def end(self, state=None, why="BackoffLimitExceeded", **status):
        if state or status:
            self.set_pod(state, **status)
        ending = {"type": "FailureTarget", "reason": why}
        if state and state["terminated"]["exitCode"] == 0:
            ending = {"type": "Complete"}
        self.job["status"] = {
            "conditions": [ending | {"status": "True", "lastTransitionTime": timestamp_of(self.now)}]
        }
        return self.step()

    def report(self, **result):
        return self.end(exited(StageResult(**result)))

    def succeed(self):
        final = self.stages[-1] in ("quantize", "import")
        return self.report(digest=digest_of(len(self.created)), summary=summary() if final else None)

    def serves(self):
        return any(obj["kind"] == "Deployment" for obj in self.desired.serving.objects)
