"""Where models and data come from. Each scheme is a module that opens a URI as a `Tree` of files."""

from quantfleet_runtime.sources.fetching import Fetched, fetch

__all__ = ["Fetched", "fetch"]
