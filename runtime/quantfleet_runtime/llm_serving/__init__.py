"""Serving a language model: an engine on loopback, and a sidecar that stands between it and traffic.

furiosa-llm answers as soon as it has loaded, counts no failed request, and reads its key once, from
its command line. The sidecar adds what the promise needs, and treats the simulator just the same.
"""
