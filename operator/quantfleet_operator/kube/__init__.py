"""Kubernetes objects: their kinds, the cache of them, and the calls that read and write them."""
