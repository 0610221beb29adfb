"""Why a request got no answer, in the terms of HTTP, gRPC and the metrics."""

from enum import Enum


class Status(Enum):
    INVALID = (400, "INVALID_ARGUMENT", 3, "invalid")
    UNAUTHENTICATED = (401, "UNAUTHENTICATED", 16, "unauthenticated")
    NOT_FOUND = (404, "NOT_FOUND", 5, "invalid")
    WRONG_METHOD = (405, "UNIMPLEMENTED", 12, "invalid")
    TOO_LARGE = (413, "INVALID_ARGUMENT", 3, "invalid")
    UNSUPPORTED_MEDIA = (415, "INVALID_ARGUMENT", 3, "invalid")
    OVERLOADED = (429, "RESOURCE_EXHAUSTED", 8, "rejected")
    ABANDONED = (499, "CANCELLED", 1, "abandoned")
    FAILED = (500, "INTERNAL", 13, "error")
    UNAVAILABLE = (503, "UNAVAILABLE", 14, "error")
    TIMED_OUT = (504, "DEADLINE_EXCEEDED", 4, "error")
    CALLER_TIMED_OUT = (504, "DEADLINE_EXCEEDED", 4, "abandoned")

    def __init__(self, http: int, grpc: str, grpc_code: int, outcome: str) -> None:
        self.http = http
        self.grpc, self.grpc_code = grpc, grpc_code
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
