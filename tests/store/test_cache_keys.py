"""A cache key covers all the code that its step could run."""

import re
import shutil
from pathlib import Path

import pytest

import quantfleet_api
import quantfleet_runtime
from quantfleet_runtime.store import cache

STEPS = ("export", "calibrate", "quantize")


@pytest.fixture
def tags(tmp_path, monkeypatch):
    """The steps' tags, from a copy of the code in `tmp_path`."""
    packages = [Path(package.__file__).parent for package in (quantfleet_api, quantfleet_runtime)]
    copies = [shutil.copytree(package, tmp_path / package.name) for package in packages]
    monkeypatch.setattr(cache, "_PACKAGES", copies)
    monkeypatch.setattr(cache, "_code_digest", cache._code_digest.__wrapped__)
    return lambda: {cache.cache_tag(step, {}) for step in STEPS}


def test_an_edit_of_code_a_default_or_a_template_changes_every_key(tags, tmp_path):
    files = ("core/engine.py", "stages/prepare.py", "report/page.html", "../quantfleet_api/spec/gate.py")
    for file in files:
        before = tags()
        path = tmp_path / "quantfleet_runtime" / file
        path.write_text(path.read_text() + "\n")
        assert before.isdisjoint(tags()), file


def test_neither_the_servers_nor_compiled_files_change_a_key(tags, tmp_path):
    before = tags()
    for file in ("serving/new.py", "llm_serving/new.py", "stages/__pycache__/new.pyc"):
        (tmp_path / "quantfleet_runtime" / file).parent.mkdir(exist_ok=True)
        (tmp_path / "quantfleet_runtime" / file).touch()
    assert tags() == before


def test_no_stage_imports_the_servers_that_keys_leave_out():
    runtime = Path(quantfleet_runtime.__file__).parent
    covered = [
        file for file in runtime.rglob("*.py") if file.relative_to(runtime).parts[0] not in cache._SERVERS
    ]
    imports = re.compile(rf"quantfleet_runtime(\.| import )({'|'.join(cache._SERVERS)})\b")
    assert imports.search((runtime / "serving/server.py").read_text())
    assert [file for file in covered if imports.search(file.read_text())] == []
