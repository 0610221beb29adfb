"""The machine that the tools run on: its cache, its locks and its commands."""

import fcntl
import os
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(
    os.environ.get("QUANTFLEET_DEV_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantfleet-dev"
).absolute()
"""Programs, images and clusters. Outside the checkout, so that clones share it."""

_STARTED = time.monotonic()
T = TypeVar("T")


class Problem(Exception):
    """Something that a developer can mend. Shown without a traceback."""


def say(message: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _STARTED), 60)
    print(f"[{minutes:2d}:{seconds:02d}] {message}", file=sys.stderr, flush=True)


def run(
    *command: str | Path,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """Returns the command's output. `env` adds to this process's environment."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, input=stdin, env={**os.environ, **(env or {})}, cwd=cwd, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise Problem(f"{words[0]} is not installed") from None
    if done.returncode:
        raise Problem(f"{shlex.join(words)} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def post(url: str, body: str) -> str:
    """To a server of our own, so never through a proxy."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, body.encode(), timeout=30) as response:
            return str(response.read().decode())
    except OSError as error:
        raise Problem(f"{url}: {error}") from None


def wait_for(what: str, check: Callable[[], T | None], timeout: float = 120, interval: float = 0.3) -> T:
    """Returns the first true result of `check`. A `Problem` from it means "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := check():
                return result
            last = ""
        except Problem as problem:
            last = f": {problem}"
        if time.monotonic() > deadline:
            raise Problem(f"waited {timeout:.0f} s in vain for {what}{last}")
        time.sleep(interval)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keeps other threads and processes out of one part of the cache."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def command_line(main: Callable[[], object]) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, so clean-up runs.
    try:
        main()
    except Problem as problem:
        sys.exit(f"error: {problem}")
    except KeyboardInterrupt:
        sys.exit(130)
