"""Furiosa's fxb for tests: the real one, or a stand-in that prints what the real one does."""

import json
import os
import zipfile
from pathlib import Path

import pytest

from hack.environments import RNGD


def real_fxb() -> Path:
    path = Path(os.environ.get("QUANTFLEET_FXB") or RNGD / "bin/fxb")
    if not path.exists():
        pytest.skip("needs Furiosa's fxb: run `make install-rngd`")
    return path


def write_bundle(path, config, *, elements=8, context=None, **model):
    """A manifest as fxb 2026.4 writes it, around a kernel that is none."""
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
    context = context or config["max_position_embeddings"]
    bucket = {"attention": {"batch_size": 1, "attention_size": context, "kv_cache_size": context - 1}}
    manifest = {
        "format_version": 2,
        "model": {
            "architecture": config["architectures"][0],
            "quant_method": config.get("quantization_config", {}).get("quant_method"),
            **{key: config[key] for key in keys},
            **model,
        },
        "parallel_config": {"tensor_parallel_size": elements, "pipeline_parallel_size": 1},
        "kernels": {"full_attention": [{"bucket": bucket, "file": "edfs/attention.edf"}]},
    }
    manifest["model"] = {key: value for key, value in manifest["model"].items() if value is not None}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("edfs/attention.edf", b"stand-in kernel")
        archive.writestr("manifest.json", json.dumps(manifest))
    return path


_SCRIPT = """#!/bin/sh
here=$(dirname "$0")
case "$*" in *--dry-run*) command=dry-run ;; *) command=$1 ;; esac
echo "$command $*" >>"$here/calls"
. "$here/$command.sh"
"""
_LOG = "2026-01-01T00:00:00.0Z  INFO furiosa_generator::fxb::build::pipeline:"
_WORKING = {
    "version": "echo 'fxb v2026.4.0 (b1baffa75)'",
    "dry-run": "mkdir sources; echo 'weight: [F, D]/f8_e4' >sources/mid_tokenwise__tw1.tc",
    "build": f"""for done in 0 0 0 1 1; do echo "{_LOG} [==··] $done/2 (50%) | Running: 1"; done
        cp "$here/compiled.fxb" "$3" """,
    "add": "echo Added",
    "check": "echo '✔   local      1.2 MiB  2026.4.0 (ae27d44cd8) — match  llama.fxb'",
    "inspect": "echo '    [2] size=65536  shape=[]|[0_1=256:256, 1_1=256:1]  dtype=f8_e4'",
}


class StandIn:
    """Each command is a piece of shell, which a test may replace."""

    def __init__(self, folder):
        folder.mkdir()
        self.path = folder / "fxb"
        self.path.write_text(_SCRIPT)
        self.path.chmod(0o755)
        (folder / "calls").touch()
        for command, shell in _WORKING.items():
            self.on(command, shell)

    def on(self, command, shell):
        self.path.with_name(f"{command}.sh").write_text(shell)

    def before(self, command, shell):
        self.on(command, f"{shell}\n{_WORKING[command]}")

    def compiles(self, config):
        return write_bundle(self.path.with_name("compiled.fxb"), config)

    def calls(self, command):
        lines = self.path.with_name("calls").read_text().splitlines()
        return [line.split()[1:] for line in lines if line.split()[0] == command]
