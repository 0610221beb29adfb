"""From a JPEG request to its answer, beside OpenCV's bare decode and resize."""
