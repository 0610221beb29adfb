"""What runs in Jobs, serving pods and the local CLI. Runs on Python 3.10, which Warboy's SDK needs."""
