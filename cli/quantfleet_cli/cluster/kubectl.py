"""Running kubectl with the user's flags."""

import json
import re
import shutil
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from quantfleet_api import GROUP, PLURAL
from quantfleet_api.failures import Cause, Failure

MODELS = f"{PLURAL}.{GROUP}"


class Kubectl:
    def __init__(self, args: Namespace) -> None:
        program = shutil.which("kubectl")
        if not program:
            raise Failure(
                Cause.TOOL_MISSING, f"`quantfleet {args.command}` needs kubectl on PATH; install it"
            )
        flags = ("namespace", "context", "kubeconfig")
        self.command = [
            program,
            *(f"--{flag}={getattr(args, flag)}" for flag in flags if getattr(args, flag)),
        ]

    def run(self, *arguments: str, stdin: str | None = None) -> str:
        finished = subprocess.run([*self.command, *arguments], input=stdin, capture_output=True, text=True)
        if finished.returncode:
            raise _failure(finished.stderr)
        return finished.stdout

    def get(self, *arguments: str) -> dict[str, Any]:
        return dict(json.loads(self.run("get", "--output=json", *arguments)))

    def model(self, name: str) -> dict[str, Any]:
        return self.get(MODELS, "--", name)

    def wait_for(
        self, name: str, done: Callable[[dict[str, Any]], object], seconds: float
    ) -> dict[str, Any] | None:
        """The model as soon as it is `done`, or None after that long."""
        deadline = time.monotonic() + seconds
        while not done(model := self.model(name)):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.3)
        return model

    def watch_model(self, name: str) -> Iterator[dict[str, Any]]:
        while True:  # The API server ends every watch sooner or later.
            with self._running(
                "get", "--watch", "--output=json", "--output-watch-events", MODELS, name
            ) as lines:
                for line in lines:
                    event = json.loads(line)
                    if event["type"] == "DELETED":
                        raise Failure(Cause.SOURCE_NOT_FOUND, f"{name} was deleted")
                    if event["type"] in ("ADDED", "MODIFIED"):
                        yield event["object"]

    @contextmanager
    def tunnel(self, *arguments: str) -> Iterator[str]:
        """Runs `proxy` or `port-forward` for as long as the block, and gives its URL."""
        with self._running(*arguments) as lines:
            if address := re.search(r"127\.0\.0\.1:\d+", lines.readline()):
                yield f"http://{address[0]}"
                return
        raise _failure(f"kubectl {arguments[0]} opened no port")

    @contextmanager
    def _running(self, *arguments: str) -> Iterator[IO[str]]:
        command = [*self.command, *arguments]
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
        ):
            assert process.stdout
            try:
                yield process.stdout
            finally:
                process.terminate()
            errors.seek(0)
            if process.wait() == 1 and (complaint := errors.read()):
                raise _failure(complaint)


def is_ready(item: dict[str, Any]) -> bool:
    """Of a pod or a node."""
    return any(c["type"] == "Ready" and c["status"] == "True" for c in item["status"].get("conditions", ()))


def _failure(complaint: str) -> Failure:
    message = (
        complaint.strip().splitlines()[-1].removeprefix("error: ") if complaint.strip() else "kubectl failed"
    )
    if "doesn't have a resource type" in message:
        message += "; is QuantFleet installed in this cluster?"
    return Failure(Cause.SOURCE_NOT_FOUND if "(NotFound)" in message else Cause.SOURCE_UNAVAILABLE, message)
