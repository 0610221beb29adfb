import pytest

from quantfleet_operator.plan.rollouts.node_list import NodeList, eligible
from quantfleet_operator.plan.rollouts.nodes import with_required_terms

NPU = "furiosa.ai/warboy"
POD = {"containers": [{"resources": {"requests": {"cpu": "1", NPU: "1"}}}]}


def node(name, cpus="8", taints=()):
    return {
        "metadata": {"name": name, "labels": {"name": name}},
        "spec": {"taints": taints},
        "status": {"allocatable": {"cpu": cpus, NPU: "1"}},
    }


@pytest.mark.parametrize(
    ("pod", "names"),
    [
        ({"containers": [{"resources": {"requests": {"cpu": "4", NPU: "1"}}}]}, {"large"}),
        ({**POD, "nodeSelector": {"name": "small"}}, {"small"}),
        ({**POD, "tolerations": [{"operator": "Exists"}]}, {"large", "small", "tainted"}),
        (
            with_required_terms(POD, [{"matchFields": [{"key": "", "operator": "In", "values": ["small"]}]}]),
            {"small"},
        ),
    ],
)
def test_an_answer_is_remembered_only_for_the_same_question(pod, names):
    nodes = NodeList(
        [node("large"), node("small", "2"), node("tainted", taints=[{"key": "a", "effect": "NoSchedule"}])]
    )
    first = eligible(POD, NPU, nodes)
    assert eligible(pod, NPU, nodes).slots.keys() == names
    assert eligible({**POD, "volumes": []}, NPU, nodes) is first
