"""Furiosa's `fxb`, always as a subprocess: it pins libraries that conflict with ours."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from quantfleet_api.failures import Cause, Failure

_QUOTED_CHARACTERS = 1500
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LOG_PREFIX = re.compile(r"^\d{4}-\S+Z +[A-Z]+ [\w:]+: ?")

HOW_TO_GET_IT = (
    "Use an rngd image that was built with Furiosa's tools, or run `make install-rngd` and set "
    "QUANTFLEET_FXB (see docs/rngd.md)"
)


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str

    def error(self) -> str:
        if self.status == -signal.SIGKILL or re.search(r"SIGKILL|signal: 9\b", self.output):
            return "it was killed, most likely for want of memory; give the Job more, or fewer CPUs"
        _, found, message = f"\n{self.output}".partition("\nerror: ")
        text = message.strip() if found else f"it exited with {self.status}: {self.output.strip()}"
        half = _QUOTED_CHARACTERS // 2
        return text if len(text) <= _QUOTED_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


@dataclass(frozen=True)
class Fxb:
    program: Path

    def run(self, *arguments: str, folder: Path, on_line: Callable[[str], None] | None = None) -> Outcome:
        """`folder` is also its home, because a Job's other folders are read-only."""
        lines = []
        with self._start(arguments, folder.resolve()) as process:
            assert process.stdout
            try:
                for raw in process.stdout:
                    lines.append(_LOG_PREFIX.sub("", _COLOUR.sub("", raw)).rstrip())
                    if on_line:
                        on_line(lines[-1])
            except BaseException:
                process.kill()
                raise
        return Outcome(process.returncode, "\n".join(lines))

    def version(self, folder: Path) -> str:
        outcome = self.run("version", folder=folder)
        if outcome.status or not (found := re.search(r"^fxb v(.+)$", outcome.output, re.MULTILINE)):
            raise Failure(Cause.TOOL_MISSING, f"{self.program} does not work: {outcome.error()}")
        return found[1]

    def _start(self, arguments: tuple[str, ...], folder: Path) -> "subprocess.Popen[str]":
        # Its Python is not ours, and with RUST_LOG it would keep the warnings that we look for to itself.
        unwanted = ("PYTHONHOME", "PYTHONPATH", "RUST_LOG", "XDG_CACHE_HOME")
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        # It looks for furiosa-tcc, which is installed beside it, on PATH.
        path = os.pathsep.join([str(self.program.parent), *os.get_exec_path()])
        try:
            return subprocess.Popen(
                [self.program, *arguments],
                cwd=folder,
                env={
                    **environment,
                    "PATH": path,
                    "HOME": str(folder),
                    "TMPDIR": str(folder),
                    "NO_COLOR": "1",
                },
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise Failure(Cause.TOOL_MISSING, f"{self.program} cannot be started: {error}") from error


def release_of(version: str | None) -> str | None:
    """Such as 2026.4.0, for what `Fxb.version` gave."""
    found = re.match(r"\d+\.\d+\.\d+", version or "")
    return found[0] if found else None


def find_fxb() -> Fxb | None:
    named = os.environ.get("QUANTFLEET_FXB")
    if found := shutil.which(named or "fxb"):
        return Fxb(Path(found).resolve())
    if named:
        raise Failure(Cause.TOOL_MISSING, f"QUANTFLEET_FXB names {named}, which is not a program")
    return None


def require_fxb() -> Fxb:
    if fxb := find_fxb():
        return fxb
    raise Failure(
        Cause.TOOL_MISSING,
        f"Furiosa's fxb is not installed. {HOW_TO_GET_IT}. To try the build without an NPU, simulate one: "
        "--simulate-npus, or the chart's simulateNPUs=true",
    )
