"""A package, so that the cluster goes down when these tests end."""
