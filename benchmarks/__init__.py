import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # For the peers too.
