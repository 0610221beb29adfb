import asyncio
import json

import pytest

from quantfleet_api.failures import Failure
from quantfleet_operator.kube import credentials
from quantfleet_operator.kube.credentials import load_configuration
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


def test_a_kubeconfigs_token_is_renewed_and_a_later_change_of_context_is_ignored(tmp_path, monkeypatch):
    def write_kubeconfig(host):
        document = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": host}}],
            "users": [{"name": "u", "user": {"tokenFile": str(token)}}],
        }
        (tmp_path / "config").write_text(json.dumps(document))

    async def sent(configuration):
        await configuration.auth_settings()
        await asyncio.sleep(0.1)
        return configuration.host, (await configuration.auth_settings())["BearerToken"]["value"]

    async def run():
        configuration = await load_configuration()
        write_kubeconfig("http://127.0.0.1:2")
        token.unlink()
        assert await sent(configuration) == ("http://127.0.0.1:1", "Bearer first")
        token.write_text("second")
        assert await sent(configuration) == ("http://127.0.0.1:1", "Bearer second")

    token = tmp_path / "token"
    token.write_text("first")
    write_kubeconfig("http://127.0.0.1:1")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setattr(credentials, "_RENEW_SECONDS", 0)
    asyncio.run(run())
