"""What large, slow and stalled callers do to a server under a memory limit, and SIGTERM to its callers."""
