"""Seeing the cluster and writing to it: the client, the watches, the cache and the Lease."""
