"""The cluster's nodes at one instant, which remember what they were asked."""

from collections.abc import Iterable, Sequence

from quantfleet_operator.kube.encoding import sorted_json
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.nodes import Eligibility, allocatable, eligibility, required_terms

_MOST_ANSWERS = 128


class NodeList(list[KubeObject]):
    """Never changed: the cache makes a new one when a node does."""

    def __init__(self, nodes: Iterable[KubeObject]) -> None:
        super().__init__(nodes)
        self.answers: dict[bytes, Eligibility] = {}
        self.advertised: dict[str, bool] = {}


def advertised(resource: str, nodes: Sequence[KubeObject]) -> bool:
    known = nodes.advertised if isinstance(nodes, NodeList) else {}
    if resource not in known:
        known[resource] = any(allocatable(node, resource) for node in nodes)
    return known[resource]


def eligible(pod: KubeObject, device: str | None, nodes: Sequence[KubeObject]) -> Eligibility:
    """`eligibility`, which with 1,000 nodes takes longer than all the rest of a plan."""
    if not isinstance(nodes, NodeList):
        return eligibility(pod, device, nodes)
    resources = [c.get("resources") for c in (*pod["containers"], *pod.get("initContainers", ()))]
    question = sorted_json(
        [device, resources, pod.get("nodeSelector"), pod.get("tolerations"), required_terms(pod)]
    )
    answer = nodes.answers.pop(question, None) or eligibility(pod, device, nodes)
    nodes.answers[question] = answer
    if len(nodes.answers) > _MOST_ANSWERS:
        del nodes.answers[next(iter(nodes.answers))]
    return answer
