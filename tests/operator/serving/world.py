"""A small Kubernetes around `plan_serving`: ReplicaSets, DaemonSets, a scheduler, kubelets and traffic.

It shares no logic with the planner. The planner sees it through caches that may lag, and every
tick checks what must always hold.
"""

import copy
import json
import random
from collections import Counter, deque
from dataclasses import replace

from quantfleet_api.devices import REVISION_LABEL
from quantfleet_operator.plan.rollouts.claims import stock_of, stocked
from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.plan import plan_serving
from quantfleet_operator.plan.rollouts.slim import slim_node, slim_pod, slim_workload
from tests.operator.serving.parts import (
    CLAIMING,
    EXITS,
    SETTINGS,
    WARBOY,
    Node,
    Pod,
    artifact,
    claimed_by,
    parse_model,
    timestamp,
)


class World:
    def __init__(self, nodes=4, devices=1, target="Warboy", seed=0, lag=0, step=2, claiming=False, **serving):
        self.random = random.Random(seed)
        self.resource = target.lower() if claiming else WARBOY
        serving |= {"devices": dict(CLAIMING)} if claiming else {}
        self.claim_templates, self.slices_unreadable = {}, None
        self.nodes = {f"n{i}": Node(f"n{i}", devices, self.resource) for i in range(nodes)}
        self.spec = {"target": target, "artifact": {"uri": f"r/m@sha256:{'0' * 64}"}, "serving": serving}
        self.metadata = {"name": "resnet", "namespace": "team", "uid": "1", "annotations": {}}
        self.settings, self.artifact, self.gated = SETTINGS, None, set()
        self.now, self.step, self.lag = 1_800_000_000.0, step, lag
        self.requests_per_tick, self.operator_running, self.metrics_reachable = 20, True, True
        self.store_up = True
        self.routes = {"HTTPRoute": {}, "GRPCRoute": {}}
        self.routes_writable = True
        self.objects, self.pods, self.restarts = {}, [], {}
        self.memory, self.plan, self.notices = {}, None, []
        self.last_seen, self.wake_at = None, 0
        self.views, self.view_age, self.node_view = deque(maxlen=lag + 1), 0, None
        self.created, self.fewest_ready, self.requests = 0, None, Counter()

    @property
    def serving(self):
        return self.spec["serving"]

    def deliver(self, name, **options):
        self.artifact = artifact(name, **options)
        self.gated.add(self.artifact.digest)
        return self

    def change_node(self, name, **changes):
        vars(self.nodes.setdefault(name, Node(name, 1, self.resource))).update(changes)
        self.node_view = None

    def remove_node(self, name):
        for pod in [pod for pod in self.pods if name in (pod.node, pod.pinned_to)]:
            self.evict(pod)
            self.pods.remove(pod)
        del self.nodes[name]
        self.node_view = None

    def evict(self, pod):
        if not pod.gone_at:
            pod.set(gone_at=self.now + (6 if pod.node else 0))

    def live(self):
        return [pod for pod in self.pods if not pod.gone_at]

    def ready(self):
        """How many pods take traffic, by artifact."""
        return Counter(pod.digest.removeprefix("sha256:") for pod in self.live() if pod.ready and pod.serves)

    def workloads(self):
        return [o for (kind, _), o in self.objects.items() if kind in ("Deployment", "DaemonSet")]

    def object(self, kind):
        (found,) = (o for (k, _), o in self.objects.items() if k == kind)
        return found

    def run(self, seconds):
        for _ in range(int(seconds / self.step)):
            self.tick()
        return self

    def run_until(self, done, seconds=3000):
        for _ in range(int(seconds / self.step)):
            self.tick()
            if done():
                return self
        raise AssertionError(f"never happened: {self.plan.reason}: {self.plan.message}; {self.ready()}")

    def settle(self, seconds=3000):
        """Runs until the plan is final and nothing is stopping, then starts counting availability anew."""
        self.run(self.step * (self.lag + 1))
        self.run_until(lambda: self.plan.state != "Progressing" and self.still(), seconds)
        lowest, self.fewest_ready = self.fewest_ready, self.ready().total()
        return lowest

    def still(self):
        return all(p.ready and not p.gone_at for p in self.pods) and len(self.workloads()) == 1

    def tick(self):
        self.now += self.step
        self.reconcile()
        self.control()
        self.schedule()
        self.run_pods()
        ready = self.ready().total()
        self.fewest_ready = ready if self.fewest_ready is None else min(ready, self.fewest_ready)
        assert {pod.digest for pod in self.pods} <= self.gated, "a pod runs an artifact that was never gated"

    def cached(self):
        for pod in self.pods:
            pod.slim = pod.slim or slim_pod(pod.as_object())
        self.node_view = self.node_view or self.seen_nodes()
        self.views.appendleft(([pod.slim for pod in self.pods], [self.slim(w) for w in self.workloads()]))
        # A cache may stand still or catch up, but never goes back.
        self.view_age = self.random.randint(0, min(self.view_age + 1, len(self.views) - 1))
        pods, workloads = self.views[self.view_age]
        return {
            "model": parse_model(json.dumps({"metadata": self.metadata, "spec": self.spec})),
            "artifact": self.artifact,
            "settings": self.settings,
            "workloads": workloads,
            "pods": pods,
            "nodes": self.node_view,
            "slices_unreadable": self.slices_unreadable,
        }

    def seen_nodes(self):
        slices = [found for node in self.nodes.values() for found in node.slices()]
        stock = {} if self.slices_unreadable else stock_of(slices)
        return [stocked(slim_node(node.as_object()), stock) for node in self.nodes.values()]

    def slim(self, workload):
        template = self.template_of(workload)
        return slim_workload({**workload, "spec": {**workload["spec"], "template": template}})

    def template_of(self, workload):
        template = workload["spec"]["template"]
        if restart := self.restarts.get(workload["metadata"]["name"]):
            template = copy.deepcopy(template)
            template["metadata"].setdefault("annotations", {})["kubectl.kubernetes.io/restartedAt"] = restart
        return template

    def reconcile(self):
        """As in the operator, a plan is made only when something changed or the last one asked."""
        cached = self.cached()
        if not self.operator_running:
            self.plan = None
            return
        if self.plan and self.memory and cached == self.last_seen and self.now < self.wake_at:
            return
        scraped = self.plan.scrape if self.plan and self.metrics_reachable else {}
        metrics = {pod.name: pod.metrics() for pod in self.pods if pod.name in scraped}
        inputs = ServingInputs(
            **cached, memory=self.memory, metrics=metrics, now=self.now, routes=self.routes
        )
        self.plan = plan = plan_serving(inputs)
        self.last_seen, self.wake_at = cached, self.now + (plan.wake_after or float("inf"))
        self.memory = json.loads(json.dumps(plan.memory))
        self.notices += plan.notices
        self.objects = {(o["kind"], o["metadata"]["name"]): o for o in plan.objects}
        self.claim_templates |= {t["metadata"]["name"]: t for t in plan.claim_templates}
        for name in plan.delete_claim_templates:
            del self.claim_templates[name]
        if self.routes_writable:
            self.write_routes(plan)
        if plan.final:
            # The operator does not look again after its writes.
            again = plan_serving(
                replace(inputs, memory=self.memory, workloads=[self.slim(w) for w in self.workloads()])
            )
            assert vars(again) == vars(plan) | {"notices": []}
        for pod in self.pods:
            if pod.name in plan.annotate_pods:
                pod.cost = int(plan.annotate_pods[pod.name]["controller.kubernetes.io/pod-deletion-cost"])
            if pod.name in plan.delete_pods:
                self.evict(pod)

    def write_routes(self, plan):
        wanted = {route["kind"]: copy.deepcopy(route) for route in plan.routes}
        for kind, route in wanted.items():
            born = self.routes[kind].get("metadata", {"creationTimestamp": timestamp(self.now)})
            route["metadata"]["creationTimestamp"] = born["creationTimestamp"]
            route["status"] = self.routes[kind].get("status", {})
        self.routes = {kind: wanted.get(kind, {}) for kind in self.routes}

    def behind(self, service):
        """The ready pods that a Service selects."""
        selector = self.objects["Service", service]["spec"]["selector"].items()
        return [
            pod for pod in self.live() if pod.ready and selector <= pod.template["metadata"]["labels"].items()
        ]

    def control(self):
        owned = {}
        for pod in self.live():
            owned.setdefault(pod.workload, []).append(pod)
        doomed = []
        for workload in self.workloads():
            pods = owned.pop(workload["metadata"]["name"], [])
            if workload["kind"] == "Deployment":
                wanted = workload["spec"]["replicas"]
                pods.sort(key=lambda p: (bool(p.node), p.ready, p.cost, self.random.random()), reverse=True)
                doomed += pods[wanted:]
                missing = [None] * (wanted - len(pods))
            else:
                affinity = workload["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]
                terms = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
                names = {term["matchFields"][0]["values"][0] for term in terms} & self.nodes.keys()
                doomed += [pod for pod in pods if pod.pinned_to not in names]
                name = workload["metadata"]["name"]
                missing = sorted(names - {pod.pinned_to for pod in self.pods if pod.workload == name})
            for node in missing:
                self.create(workload, node)
        self.stop([*doomed, *(pod for orphans in owned.values() for pod in orphans)])

    def create(self, workload, node):
        self.created += 1
        name, template = workload["metadata"]["name"], self.template_of(workload)
        (config,) = (e for e in template["spec"]["containers"][-1]["env"] if e["name"] == "QUANTFLEET_SERVER")
        assert template["metadata"]["labels"][REVISION_LABEL] in name
        digest = json.loads(config["value"])["digest"]
        pod = Pod(f"{name}-{self.created:05}", name, template, digest, self.now, node)
        for claim in template["spec"].get("resourceClaims", ()):
            pod.claimed = claimed_by(self.claim_templates[claim["resourceClaimTemplateName"]])
        self.pods.append(pod)

    def stop(self, pods):
        for pod in pods:
            pod.set(gone_at=self.now + (self.random.choice((5, 6, 12)) if pod.node else 0))
        self.on_stopped([pod for pod in pods if pod.ready])

    def on_stopped(self, pods):
        """Called with the ready pods that the operator's latest objects cost."""

    def usable(self, pod, node):
        spec = pod.template["spec"]
        selected = spec.get("nodeSelector", {}).items() <= node.labels.items()
        return selected and not node.cordoned and (not node.taints or bool(spec.get("tolerations")))

    def schedule(self):
        """Waiting pods are tried in any order, and one that was refused is often in back-off."""
        pending = [pod for pod in self.live() if not pod.node]
        used = Counter()
        for pod in self.pods if pending else ():
            used[pod.node] += pod.devices[1]
        free = {name: node.devices - node.taken_by_others - used[name] for name, node in self.nodes.items()}
        roomy = [name for name in free if free[name] > 0]
        self.random.shuffle(pending)
        self.random.shuffle(roomy)
        for pod in pending:
            if pod.unschedulable and self.random.random() < 0.2:
                continue
            resource, count = pod.devices
            for name in [pod.pinned_to] if pod.pinned_to else reversed(roomy) if count else self.nodes:
                node = self.nodes[name]
                if self.usable(pod, node) and (
                    not count or (node.resource == resource and free[name] >= count)
                ):
                    pod.set(node=name, unschedulable=False, due=self.now + self.random.choice((2, 4, 10)))
                    free[name] -= count
                    if count and not free[name]:
                        roomy.remove(name)
                    break
            else:
                if not pod.unschedulable:
                    pod.set(unschedulable=True)

    def run_pods(self):
        self.pods = [pod for pod in self.pods if not pod.gone_at or pod.gone_at > self.now]
        for pod in self.live():
            if pod.ready:
                pod.served += self.requests_per_tick
                self.requests[pod.kind] += self.requests_per_tick
            elif pod.node and pod.due <= self.now and pod.kind != "hanging":
                if message := EXITS.get(pod.kind if self.store_up else "unreachable"):
                    pod.set(exits=pod.exits + 1, exit_message=message, due=self.now + 10)
                else:
                    pod.set(ready=True)


def serving(nodes=4, replicas=4, **options):
    """A world in which a first revision, good-1, has rolled out."""
    world = World(nodes=nodes, replicas=replicas, **options).deliver("good-1")
    world.settle()
    world.notices.clear()
    return world
