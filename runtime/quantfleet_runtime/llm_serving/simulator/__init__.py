"""Stands in for `furiosa-llm serve` where NPUs are simulated: its flags, routes and metrics, on a CPU."""
