"""The `quantfleet` commands. Each is imported only when it runs, so each needs only its own extra."""
