"""Turns a user's files into samples.

`layout` chooses the files, a reader in `formats` presents each as a `Table`, `columns` finds the
inputs and the label, and `dataset` samples the rows in one pass. Where a file can be read in two
ways, the build stops and names the field that settles it: a misread file would give a wrong verdict.
"""

from quantfleet_runtime.data.dataset import Dataset, read_dataset

__all__ = ["Dataset", "read_dataset"]
