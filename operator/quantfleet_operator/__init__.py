"""The operator: watches, one work queue, and a pure function from what exists to what should."""
