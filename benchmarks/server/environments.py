"""The peers' own environments, each made on first use from its lock file in peers/."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from hack.host import CACHE, Problem, locked, run, say

PEERS = Path(__file__).parent / "peers"


def python_of(peer: str) -> Path:
    lock = PEERS / f"{peer}.txt"
    key = hashlib.sha256(lock.read_bytes() + sys.version.encode()).hexdigest()[:12]
    folder = CACHE / "peers" / f"{peer}-{key}"
    with locked(f"peer-{peer}"):
        if not (folder / "installed").exists():
            uv = (
                os.environ.get("UV")
                or shutil.which("uv")
                or shutil.which("uv", path=Path(sys.executable).parent)
            )
            if not uv:
                raise Problem(f"needs uv to install {peer}: put it on PATH, or run this through make")
            say(f"Installing {peer}")
            shutil.rmtree(folder, ignore_errors=True)
            run(uv, "venv", "--quiet", "--python", sys.executable, folder)
            run(uv, "pip", "sync", "--quiet", "--python", folder, lock)
            (folder / "installed").touch()
    return folder / "bin" / "python"
