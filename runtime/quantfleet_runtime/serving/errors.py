"""Why a request got no answer, in the terms of HTTP, gRPC and the metrics."""

from enum import Enum


class Status(Enum):
    INVALID = (400, "INVALID_ARGUMENT", "invalid")
    UNAUTHENTICATED = (401, "UNAUTHENTICATED", "unauthenticated")
    NOT_FOUND = (404, "NOT_FOUND", "invalid")
    WRONG_METHOD = (405, "UNIMPLEMENTED", "invalid")
    TOO_LARGE = (413, "INVALID_ARGUMENT", "invalid")
    UNSUPPORTED_MEDIA = (415, "INVALID_ARGUMENT", "invalid")
    OVERLOADED = (429, "RESOURCE_EXHAUSTED", "rejected")
    ABANDONED = (499, "CANCELLED", "abandoned")
    FAILED = (500, "INTERNAL", "error")
    UNAVAILABLE = (503, "UNAVAILABLE", "error")
    TIMED_OUT = (504, "DEADLINE_EXCEEDED", "error")
    CALLER_TIMED_OUT = (504, "DEADLINE_EXCEEDED", "abandoned")

    def __init__(self, http: int, grpc: str, outcome: str) -> None:
        self.http = http
        self.grpc = grpc
        self.outcome = outcome


class RequestError(Exception):
    """Its message goes to the caller. It may quote the request, so it is never logged."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status
        # gRPC sends it as a header, and clients refuse large ones.
        self.message = message if len(message) <= 800 else message[:800] + "..."

    def forget_frames(self) -> None:
        """They hold the request's bytes, and often the error itself, which delays freeing them."""
        self.__traceback__ = self.__context__ = None


def invalid(message: str) -> RequestError:
    return RequestError(Status.INVALID, message)


def too_large(message: str) -> RequestError:
    return RequestError(Status.TOO_LARGE, message)
