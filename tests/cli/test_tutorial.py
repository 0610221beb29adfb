"""The tutorial's commands, exactly as they stand on the page."""

import json
import os
import re
import subprocess

import pytest

from hack.host import ROOT
from hack.testbed.instance import Instance, obstacle

pytestmark = pytest.mark.slow


def follow(section, tmp_path, **environment):
    """What the section's commands print."""
    text = (ROOT / "docs/tutorial.md").read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    script = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    # The page writes into build/. A server that a failure leaves behind must not outlive the test.
    script = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n" + script.replace("build/", f"{tmp_path}/")
    environment = {**os.environ, "QUANTFLEET_CACHE": str(tmp_path / "cache"), **environment}
    log = tmp_path / "log"
    with log.open("w") as output:
        shell = subprocess.run(
            ["bash", "-ec", script], cwd=ROOT, env=environment, stdout=output, stderr=output
        )
    assert shell.returncode == 0, log.read_text()
    return log.read_text()


def test_on_your_machine(tmp_path):
    assert re.search(r'"label":\s*"POSITIVE"', follow("On your machine", tmp_path))
    assert json.loads((tmp_path / "sentiment/report.json").read_text())["gate"]["passed"]
    assert (tmp_path / "sentiment/report.html").exists()


@pytest.mark.faults
def test_in_a_cluster(tmp_path):
    if reason := obstacle(2):
        pytest.skip(reason)
    try:
        printed = follow("In a cluster", tmp_path, QUANTFLEET_CLUSTER_DIR=str(tmp_path / "cluster"))
    finally:
        Instance(tmp_path / "cluster").down()
    assert re.search("POSITIVE.*GateFailed.*NEGATIVE", printed, re.DOTALL), printed
    assert "Rows that changed" in (tmp_path / "failed.html").read_text()
