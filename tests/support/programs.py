"""Programs for tests, from PATH or installed on first use. hack/programs.py lists them."""

import os
from pathlib import Path

import pytest

from hack import programs
from hack.host import Problem


def program(name: str) -> Path:
    """Skips the test where the program can be neither found nor installed."""
    if os.environ.get("QUANTFLEET_TEST_OFFLINE") and not programs.find(name):
        pytest.skip(f"{name} is not installed; `make test` installs it")
    try:
        return programs.program(name)
    except Problem as problem:
        pytest.skip(str(problem))
