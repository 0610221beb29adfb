"""What the commands that set an annotation say. kubectl is a stand-in; tests/cluster has the real one."""

import shutil

import pytest

from quantfleet_cli.cluster import actions
from quantfleet_cli.cluster.kubectl import Kubectl
from quantfleet_cli.main import main


def entry(revision, outcome, **more):
    return {"revision": revision, "outcome": outcome, "artifact": "sha256:a", "startedAt": "t0", **more}


SERVING = entry("new", "Serving", stableAt="t1")
REPLACED = entry("old", "Replaced", stableAt="t0", endedAt="t1", undoable=True)


@pytest.fixture
def cluster(monkeypatch):
    """Takes the model's history before and after an annotation, and gives the annotations that were set."""

    def cluster(before, after):
        annotations = []

        def model(*_):
            status = {"history": after if annotations else before}
            return {"metadata": {"name": "m", "generation": 1}, "spec": {}, "status": status}

        monkeypatch.setattr(shutil, "which", lambda name: name)
        monkeypatch.setattr(actions, "_NOTICE_SECONDS", 0)
        monkeypatch.setattr(Kubectl, "model", model)
        monkeypatch.setattr(Kubectl, "run", lambda _, *arguments: annotations.append(arguments[-1]))
        return annotations

    return cluster


@pytest.mark.parametrize("noticed", [True, False])
@pytest.mark.parametrize(
    ("command", "before", "annotation", "started", "unnoticed_code"),
    [
        ("retry", [SERVING], "retry=", "retry started", 0),
        ("rebuild", [SERVING], "rebuild=", "rebuild started", 0),
        ("undo", [SERVING, REPLACED], "undo=old ", "going back to revision old", 1),
        ("approve", [entry("old", "AwaitingApproval"), SERVING], "approve=old", "revision old approved", 1),
    ],
)
def test_a_request_says_whether_the_operator_took_it_up(
    cluster, capsys, command, before, annotation, started, unnoticed_code, noticed
):
    annotations = cluster(before, [entry("old", "RollingOut"), SERVING] if noticed else before)
    assert main([command, "m"]) == (0 if noticed else unnoticed_code)
    said = "".join(capsys.readouterr())
    assert (started in said, "not started" in said) == (noticed, not noticed)
    (written,) = annotations
    assert written.startswith(f"quantfleet.dev/{annotation}")


def test_history_puts_each_value_under_its_heading(cluster, capsys):
    gate = {
        "passed": True,
        "metric": "f1",
        "float": 91,
        "quantized": 90,
        "samples": 9,
        "scoredOn": "Artifact",
    }
    cluster([SERVING | {"gate": gate, "source": {"uri": "hf://a/b", "commit": "c" * 40}}, REPLACED], [])
    assert main(["history", "m"]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[:3]] == [
        "REVISION OUTCOME STARTED STABLE ENDED METRIC FLOAT QUANTIZED ARTIFACT SOURCE COMMIT",
        "new Serving t0 t1 - f1 91.00 90.00 sha256:a hf://a/b cccccccccccc",
        "old Replaced t0 t0 t1 - - - sha256:a - -",
    ]
