import asyncio

import pytest

from quantfleet_api.failures import Failure
from quantfleet_operator.cluster.client import load_configuration
from quantfleet_operator.main import load_settings


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("maxConcurrentBuilds: 0", "maxConcurrentBuilds: Input should be greater"),
        ("simulateNPU: true", "there is no setting simulateNPU"),
        ("- a", "must hold a mapping"),
        ("a: [", "settings.yaml"),
        (None, "No such file"),
    ],
)
def test_a_bad_settings_file_is_explained(tmp_path, text, words):
    if text:
        (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(Failure, match=words):
        load_settings(tmp_path / "settings.yaml")


@pytest.mark.parametrize("text", [None, "", "a: [", "clusters: []"])
def test_a_missing_or_broken_kubeconfig_is_explained(tmp_path, monkeypatch, text):
    if text is not None:
        (tmp_path / "config").write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with pytest.raises(Failure, match="set KUBECONFIG"):
        asyncio.run(load_configuration())
