"""How Furiosa's device plugins and DRA driver present NPUs, and how a pod shows its revision."""

from quantfleet_api import GROUP

REVISION_LABEL = f"{GROUP}/revision"
"""On serving pods and their workloads."""

LEGACY_RESOURCE = "beta.furiosa.ai/npu"
"""Names a Warboy or an RNGD: only the node's family label tells which."""

FAMILY_LABELS = ("furiosa.ai/npu.family", "beta.furiosa.ai/npu.family")
RNGD_FAMILY = ("rngd", "Rngd", "RNGD", "renegade")
"""How those labels name an RNGD. The last is the legacy feature discovery's."""

DRIVER_LABEL = "furiosa.ai/npu.driver.version"
"""Nodes also have it with `.major` and `.minor` added."""
OLDEST_RNGD_DRIVER = (2026, 4)
"""No furiosa-llm that we have built for runs on an older one."""

WARBOY_ELEMENTS = 2
"""The processing elements of one card."""

WARBOY_RESOURCES = {
    "furiosa.ai/warboy-1core.8gb": 1,
    "furiosa.ai/warboy": 2,
    "furiosa.ai/warboy-2core.16gb": 2,
    LEGACY_RESOURCE: 2,
}
"""The processing elements in one unit of each resource, smallest first."""

RNGD_ELEMENTS = 8
"""The processing elements of one device. Furiosa counts tensor parallelism in them."""

RNGD_RESOURCE = "furiosa.ai/rngd"
"""A whole device. The other names are parts of one, which no model's kernels fit."""
RNGD_RESOURCES = (
    RNGD_RESOURCE,
    "furiosa.ai/rngd-1core.6gb",
    "furiosa.ai/rngd-2core.12gb",
    "furiosa.ai/rngd-4core.24gb",
)

NPU_RESOURCES = (*WARBOY_RESOURCES, *RNGD_RESOURCES)

DRA_DRIVER = "npu.furiosa.ai"
"""Also the name of its DeviceClass, and the domain of its attributes. Each device is a whole card."""
DRA_ARCHITECTURES = {"Warboy": "warboy", "RNGD": "rngd"}
"""The attribute `arch` of each target's devices."""


def rngds_for(elements: int) -> int:
    """How many devices hold that many processing elements."""
    return -(-elements // RNGD_ELEMENTS)
