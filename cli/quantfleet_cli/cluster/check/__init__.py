"""`quantfleet check`: one small model, from apply to an answer, on each kind of NPU in the cluster."""
