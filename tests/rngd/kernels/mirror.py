"""A mirror of the Hugging Face Hub on loopback, with one of Furiosa's repositories."""

import hashlib
import json
import re

import pytest
from huggingface_hub import constants

from quantfleet_runtime.sources import web
from quantfleet_runtime.targets.rngd.config import patched_config
from tests.support.fxb import write_bundle
from tests.support.llm_configs import QWEN3

REPOSITORY = "furiosa-ai/Qwen3-8B-FP8"


class Mirror:
    def __init__(self, start, folder):
        self.files, self.status, self._folder = {}, None, folder
        self.repository, self.revision = REPOSITORY, "v2026.4"
        self.server = start(answer=self._answer)

    def publish(self, config, bfloat16=False, **manifest):
        config = patched_config(config, bfloat16)
        bundle = write_bundle(self._folder / "published.fxb", config, of_furiosa=True, **manifest)
        self.files = {
            "config.json": json.dumps(config).encode(),
            "model.safetensors": b"never asked for",
            "qwen3.fxb": bundle.read_bytes(),
        }

    @property
    def commit(self):
        return hashlib.sha256(repr(self.files).encode()).hexdigest()[:40]

    def downloads(self):
        return {seen.path.rpartition("/")[2] for seen in self.server.seen if "/resolve/" in seen.path}

    def _answer(self, seen):
        if self.status:
            return self.status, {}, b""
        if file := re.fullmatch(f"/{self.repository}/resolve/{self.commit}/(.+)", seen.path):
            content = self.files[file[1]]
            tag = hashlib.sha256(content).hexdigest()
            return 200, {"X-Repo-Commit": self.commit, "ETag": f'"{tag}"'}, content
        if seen.path == f"/api/models/{self.repository}/revision/{self.revision}":
            return 200, {}, json.dumps({"id": self.repository, "sha": self.commit}).encode()
        if seen.path == f"/api/models/{self.repository}/tree/{self.commit}":
            entries = [{"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in self.files.items()]
            return 200, {}, json.dumps(entries).encode()
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""


@pytest.fixture
def mirror(serve, monkeypatch, tmp_path):
    mirror = Mirror(serve, tmp_path)
    mirror.publish(QWEN3)
    monkeypatch.setenv("HF_ENDPOINT", mirror.server.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(web, "RETRY_SECONDS", (0,))
    return mirror
