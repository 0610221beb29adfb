"""What runs: kopf's handlers, the queue, the Lease, the probes and the metrics."""
