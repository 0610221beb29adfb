"""A server of several processes, for pods with more CPUs than one event loop can feed.

Each process is a whole server on the same ports, and the kernel deals out the connections. The first is the
owner: it alone has the engine, and it starts the others, the fronts, which send it their batches to run. Each
has an equal share of the memory budget and of the queue, so that none waits for another to admit a request.
"""
