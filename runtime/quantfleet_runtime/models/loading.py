"""Calling into transformers: only on local files, and with its errors put in the manifest's terms."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource


@contextmanager
def through_transformers(what: str, source: ModelSource) -> Iterator[dict[str, Any]]:
    """Yields the arguments for `from_pretrained`."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        # Left unset, trust_remote_code asks on the terminal.
        yield {"local_files_only": True, "trust_remote_code": source.trust_remote_code}
    except (Failure, MemoryError):
        raise
    except Exception as error:  # transformers raises every kind.
        if "trust_remote_code" in str(error) and not source.trust_remote_code:
            raise Failure(
                Cause.UNSUPPORTED_MODEL,
                f"model: its {what} needs Python code that comes with it; read that code, pin a revision "
                "and set model.trustRemoteCode: true",
            ) from error
        raise Failure(Cause.INVALID_MODEL, f"model: cannot load its {what}: {brief(error)}") from error


def brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
