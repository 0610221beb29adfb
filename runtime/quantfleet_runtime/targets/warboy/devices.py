"""Which of a node's Warboys a model is loaded on, and why one may not open."""

import os
import re
from pathlib import Path

from quantfleet_api.devices import WARBOY_ELEMENTS

DEVICE_FILES = Path("/dev")

_FUSED = re.compile(r"(npu\d+pe|npu:\d+:)0-1")


def device_specification(processing_elements: int | None, copies: int) -> str:
    """In the syntax of Furiosa's runtime. What the user or the device plugin chose comes first."""
    elements = processing_elements or WARBOY_ELEMENTS
    chosen = os.environ.get("FURIOSA_DEVICES") or os.environ.get("NPU_DEVNAME")
    if not chosen:
        return f"warboy({elements})*{copies}"
    # The legacy plugin names a card as its two elements fused, which a model for one cannot run on.
    return chosen if elements == WARBOY_ELEMENTS else _FUSED.sub(r"\g<1>0,\g<1>1", chosen)


def what_to_check() -> str:
    """For a model that did not load."""
    for file in sorted(DEVICE_FILES.glob("npu[0-9]*")):
        if not os.access(file, os.R_OK | os.W_OK):
            group = file.stat().st_gid
            return (
                f"user {os.getuid()} may not open {file}, which belongs to group {group}; set "
                f"serving.devices.groupId, or the chart's serving.deviceGroupId, to {group}. Outside a "
                "cluster, join that group"
            )
    return "check the node's driver, and that nothing else holds the device"
