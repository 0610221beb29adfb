"""Sigstore's `cosign`, on files alone. It is given no registry, and asks no Sigstore service."""

import shutil
import subprocess
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import SIGNING_KEY, SIGNING_PASSWORD
from quantfleet_runtime.core.scratch import scratch_folder

_SECONDS = 120
_PLAIN_SIGNATURE = "--new-bundle-format=false"
_BAD_KEY = "loading public key"


def public_key(secret: Path) -> str:
    """`secret` is a folder with the files of the Secret that `cosign generate-key-pair` makes."""
    return _with_key(secret, "public-key")


def sign(payload: Path, secret: Path) -> str:
    offline = ("--use-signing-config=false", "--tlog-upload=false")
    return _with_key(secret, "sign-blob", "--yes", _PLAIN_SIGNATURE, *offline, str(payload)).strip()


def verifies(payload: Path, signature: str, key: str) -> bool:
    with scratch_folder() as scratch:
        # Never as arguments, where cosign would take a URL for something to fetch.
        (scratch / "key").write_text(key)
        (scratch / "signature").write_text(signature)
        files = (f"--key={scratch / 'key'}", f"--signature={scratch / 'signature'}", str(payload))
        done = _run("verify-blob", "--insecure-ignore-tlog", _PLAIN_SIGNATURE, *files)
    if done.returncode and _BAD_KEY in done.stderr:
        raise Failure(
            Cause.INVALID_SPEC,
            f"the chart's signing.trustedKeys: {_last_line(done.stderr)}; give the text of a cosign.pub",
        )
    return done.returncode == 0


def _with_key(secret: Path, command: str, *arguments: str) -> str:
    password = secret / SIGNING_PASSWORD
    given = password.read_text().rstrip("\r\n") if password.exists() else ""
    done = _run(command, f"--key={secret / SIGNING_KEY}", *arguments, COSIGN_PASSWORD=given)
    if done.returncode:
        raise Failure(
            Cause.SIGNING_FAILED,
            f"cosign cannot use the Secret of the chart's signing.secretName ({_last_line(done.stderr)}); "
            f"it needs {SIGNING_KEY} and {SIGNING_PASSWORD}, as `cosign generate-key-pair` makes them",
        )
    return done.stdout


def _run(*arguments: str, **variables: str) -> "subprocess.CompletedProcess[str]":
    program = shutil.which("cosign")
    if program is None:
        raise Failure(Cause.TOOL_MISSING, "cosign is not on PATH; use images of the operator's release")
    # Not the pod's environment: a COSIGN_ variable there can set any flag.
    return subprocess.run(
        [program, *arguments],
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_SECONDS,
    )


def _last_line(said: str) -> str:
    return said.strip().rpartition("\n")[2].removeprefix("error during command execution: ")
