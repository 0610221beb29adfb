"""A command imports no more than its extra brings, and names the extra if that is missing."""

import subprocess
import sys
from types import SimpleNamespace

from quantfleet import extras
from quantfleet_cli.main import main

WITHOUT_EXTRAS = """
import importlib, pkgutil, sys

sys.modules.update(dict.fromkeys(["aiohttp", "kopf", "kubernetes", "msgspec", "numpy", "prometheus_client"]))
from quantfleet_cli import cluster

for module in pkgutil.walk_packages(cluster.__path__, f"{cluster.__name__}."):
    importlib.import_module(module.name)
"""


def test_the_cluster_commands_need_no_extra():
    finished = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_an_extra_that_this_python_cannot_install_is_not_advised(monkeypatch, capsys):
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=(3, 10, 14)))
    assert main(["operator"]) == 2
    assert "needs Python 3.11 or later" in capsys.readouterr().err


def test_the_operator_names_its_extra_where_only_kopf_is_missing(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name == "kopf" else name)
    assert main(["operator", "--settings", str(tmp_path / "absent.yaml")]) == 2
    assert "needs the operator extra (kopf is missing)" in capsys.readouterr().err
