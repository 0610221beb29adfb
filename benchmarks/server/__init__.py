"""The server beside KServe, MLServer, a bare Starlette route and the model called in-process."""
