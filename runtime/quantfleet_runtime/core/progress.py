"""Progress lines, the same in a terminal and in a Job's log."""

import logging


def show_progress() -> None:
    """Ours alone: libraries log URLs, and those may hold credentials."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for package in ("quantfleet_cli", "quantfleet_runtime"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
