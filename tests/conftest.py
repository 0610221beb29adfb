import os
import random
from pathlib import Path

import pytest

from tests.support.cluster import control_plane  # noqa: F401

# Cloud SDKs must not look for credentials at metadata addresses.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Tests and their tools may start ONNX Runtime before the product does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

TESTS = Path(__file__).parent
SLOW_FOLDERS = ("install", "interop", "rngd", "warboy")
"""Their tests need an environment of their own, or models that take long to train."""


def pytest_xdist_setupnodes():
    """Workers must collect the same names, and a name that shows a set depends on the seed of hashes."""
    os.environ["PYTHONHASHSEED"] = str(random.randrange(1, 2**32))


def pytest_sessionstart(session):
    if hasattr(session.config, "workerinput"):
        del os.environ["PYTHONHASHSEED"]  # Builds must give the same digests under any seed.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share fixtures, so one worker takes them all. The cluster's take longest, and lead."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.relative_to(TESTS).parts[0]))
        if "installed_cluster" in item.fixturenames:
            item.add_marker("cluster")
        if "control_plane" in item.fixturenames or item.path.parent.name in SLOW_FOLDERS:
            item.add_marker("slow")
    items.sort(key=lambda item: item.get_closest_marker("cluster") is None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _refuse_skip(report):
    """CI has all that any test needs, so a skip there would hide a test that never ran."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"No test may skip under CI=true. {report.longrepr[2]}"
    return report
