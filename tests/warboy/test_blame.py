"""A failed gate on Warboy names the node that did the harm, with the real SDK."""

import json

import numpy as np

from tests.support.small_builds import graph, node, prepared_tensors


def head(joined):
    """Box corners in the hundreds and scores below one, as one output or as two."""
    random = np.random.default_rng(0)
    weights = {"wide": 200 * random.random((4, 3, 1, 1)), "narrow": random.normal(size=(2, 3, 1, 1))}
    nodes = [
        node("Conv", ["x", "wide"], ["boxes"], "locate"),
        node("Conv", ["x", "narrow"], ["logits"], "classify"),
        node("Sigmoid", ["logits"], ["scores"], "squash"),
        *([node("Concat", ["boxes", "scores"], ["found"], "join", axis=1)] if joined else []),
    ]
    outputs = {"found": 6} if joined else {"boxes": 4, "scores": 2}
    return graph(nodes, {"x": ["n", 3, 4, 4]}, {name: ["n", c, 4, 4] for name, c in outputs.items()}, weights)


def test_scores_lost_in_a_join_fail_the_gate_and_pass_as_the_output_of_their_own_that_it_advises(
    sdk, tmp_path
):
    def report(joined):
        prepared = prepared_tensors(tmp_path / str(joined), head(joined), lambda r, shape: r.random(shape))
        return json.loads((sdk.build(prepared, warboy={"cutAt": []}) / "report.json").read_text())

    failed = report(joined=True)
    assert "channels 4-5 of axis 1" in failed["gate"]["reason"]
    worst, second = failed["search"]["sensitivity"][:2]
    assert worst["name"].endswith("(Concat)")
    assert worst["distance"] > 10 * second["distance"]
    assert failed["advice"][0]["text"].startswith('Export channels 4-5 of "found" as an output of their own')
    assert "cutAt: null" in failed["advice"][1]["yaml"]
    assert report(joined=False)["gate"]["passed"]
