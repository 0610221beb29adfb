"""What differs between a Job and a local build when they read a source."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    """What sources may reach."""

    scratch: Path
    """For downloads and unpacked archives."""
    local_root: Path | None = None
    """What relative paths start from. None in a Job, where local paths are refused."""
    mounts: Path | None = None
    """`MOUNT_ROOT` in a Job. None in the CLI, where credentials come from the environment."""
    volumes: Path | None = None
    """What the CLI has in place of a Job's pvc/NAME and configmap/NAME."""
