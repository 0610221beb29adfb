"""What runs in Jobs, serving pods and the local CLI. Runs on Python 3.10, which Warboy's SDK needs."""

import os

# ONNX Runtime reports to Microsoft unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
