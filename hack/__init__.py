"""Development tools. What `make install` and `hack/cluster` import needs the standard library alone."""
