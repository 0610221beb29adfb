"""A real, throwaway Kubernetes that needs no Docker engine and pulls no image.

It lives in its own network, mount and PID namespaces, with no route out, so any number can run side
by side and killing one process ends it. `instance` is the view from the host; `control_plane` and
`node` run inside.
"""
