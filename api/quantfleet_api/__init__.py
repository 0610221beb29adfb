"""What the operator, the Jobs and the server agree on. Imports nothing else of QuantFleet."""

GROUP = "quantfleet.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "QuantizedModel"
PLURAL = "quantizedmodels"

RETRY_ANNOTATION = f"{GROUP}/retry"
"""A new value tries a failed build or a rolled-back revision again."""

REBUILD_ANNOTATION = f"{GROUP}/rebuild"
"""A new value builds again from the sources as they are now."""

UNDO_ANNOTATION = f"{GROUP}/undo"
"""A new value goes back to the revision that its first word names, until the spec asks for another."""

APPROVE_ANNOTATION = f"{GROUP}/approve"
"""Names the revision that may take traffic, under `serving.rollout.approval: Manual`."""
