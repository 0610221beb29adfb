"""The bundled store: a plain OCI registry on loopback, behind a proxy that keeps namespaces apart.

Each namespace has one repository, of its own name. A pod proves its namespace with a service account
token, and the token's audience says whether it may write. No key or password exists to be leaked
or renewed, and because every push passes the proxy, clean-up knows when none is under way.
"""
