"""What a killed build leaves behind, and that the next one copes with it."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from quantfleet import output_folder
from quantfleet_api.failures import Failure
from quantfleet_runtime.core.scratch import scratch_folder
from quantfleet_runtime.store.layout import BLOBS, Layout

HOLD = """
import sys, pathlib
from quantfleet_runtime.core.scratch import scratch_folder
with scratch_folder(*map(pathlib.Path, sys.argv[1:])) as folder:
    (folder / "half").write_text("a download")
    print(folder, flush=True)
    sys.stdin.read()
"""


def holding(*arguments, **environment):
    command, pipe = [sys.executable, "-c", HOLD, *arguments], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | environment)


def test_scratch_is_spared_while_its_process_lives_and_removed_once_it_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "quantfleet-notes").mkdir()
    with holding(TMPDIR=str(tmp_path)) as process:
        theirs = Path(process.stdout.readline().strip())
        with scratch_folder():
            assert (theirs / "half").exists()
        process.kill()
    assert theirs.exists()
    with scratch_folder():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["quantfleet-notes"]


def pushed(store, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return store.push(folder, None)


def test_the_next_write_removes_a_partial_blob(tmp_path):
    store = Layout(tmp_path / "cache")
    (store.folder / BLOBS).mkdir(parents=True)
    with holding(store.folder / BLOBS) as process:
        partial = Path(process.stdout.readline().strip())
        process.kill()
    assert partial.exists()
    pushed(store, tmp_path / "files", {"a": "1"})
    assert not partial.exists()


def killed_at(step, act):
    """Runs `act` in a child that dies, with no clean-up, at its `step`th change of a file."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def watch(event, _):
            if event in ("os.rename", "os.remove", "os.link", "os.rmdir") and next(steps) == step:
                os._exit(9)

        try:
            sys.addaudithook(watch)
            act()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_any_point_of_the_swap_leaves_a_whole_artifact_for_the_next_build(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store, out = Layout(tmp_path / "store"), tmp_path / "out"
    old = pushed(store, tmp_path / "old", {"artifact.json": "1", "model.onnx": "1", "task/task.json": "1"})
    new = pushed(store, tmp_path / "new", {"artifact.json": "2", "report.json": "2"})
    output_folder.write(store, old, out, "model")
    (out / "notes.txt").write_text("mine")
    listing = sorted(out.rglob("*"))

    found = set()
    for step in itertools.count():
        if not killed_at(step, lambda: output_folder.write(store, new, out, "model")):
            break
        output_folder.check_writable(out)
        _, digest = output_folder.verify(out)
        assert (out / "model.onnx").exists() == (digest == old)
        found.add(digest)
        output_folder.write(store, old, out, "model")
        assert sorted(out.rglob("*")) == listing
    assert found == {old, new}

    (out / "model.onnx").write_text("mine too")
    with pytest.raises(Failure, match="no earlier build wrote"):
        output_folder.check_writable(out)
