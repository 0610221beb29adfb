"""`Auto` on public models, beside the float model and recipes tuned by hand."""
