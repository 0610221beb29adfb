"""Errors in the shape that OpenAI's clients read."""

import msgspec

from quantfleet_runtime.serving.asgi import Reply, error_reply
from quantfleet_runtime.serving.errors import RequestError


def error_body(error: RequestError) -> bytes:
    kind = (
        "invalid_request_error" if error.status.outcome in ("invalid", "unauthenticated") else "server_error"
    )
    details = {"message": error.message, "type": kind, "param": None, "code": error.status.name.lower()}
    return msgspec.json.encode({"error": details})


def error_event(error: RequestError) -> bytes:
    """For a stream, whose status has been sent."""
    return b"data: %s\n\n" % error_body(error)


def openai_reply(error: RequestError) -> Reply:
    return error_reply(error)._replace(body=error_body(error))
