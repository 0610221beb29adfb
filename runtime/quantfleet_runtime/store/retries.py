"""When to try a request to a registry again, and after how long."""

import logging
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import sleep, time
from typing import TypeVar

from quantfleet_api.failures import Cause, Failure

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSES = (0.5, 2.0, 5.0)
_THROTTLED_SECONDS = 300
"""How long in all one request waits for a registry that asks it to. Longer is for the Job's own retry."""


class Refusal(Failure):
    """A request that failed. `status` is None where no answer came."""

    def __init__(self, cause: Cause, message: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(cause, message)
        self.status = status
        self.asked_seconds = _seconds(retry_after.strip())

    @property
    def throttled(self) -> bool:
        return self.status == 429 or (self.status == 503 and self.asked_seconds > 0)


def _seconds(retry_after: str) -> float:
    with suppress(ValueError, OverflowError):
        if retry_after.isdigit():
            return float(retry_after)
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time())
    return 0


class Retries:
    """One request's allowance. A transfer gets a new one whenever it comes further than before."""

    def __init__(self) -> None:
        self._pauses = iter(_PAUSES)
        self._throttled = 0.0

    def pause(self, refusal: Refusal) -> None:
        """Raises where there is to be no other attempt."""
        if refusal.throttled:
            # At least doubles, for a registry that names no time or too short a one.
            seconds = max(refusal.asked_seconds, self._throttled, 1)
            self._throttled += seconds
            if self._throttled > _THROTTLED_SECONDS:
                message = f"{refusal}; it limits requests: try again in {seconds:.0f} s, or raise its limit"
                raise Failure(refusal.cause, message) from None
        elif not refusal.cause.transient or (seconds := next(self._pauses, -1)) < 0:
            raise refusal from None
        log.info("Trying again in %.1f s: %s", seconds, refusal)
        sleep(seconds)


def retrying(attempt: Callable[[], T]) -> T:
    retries = Retries()
    while True:
        try:
            return attempt()
        except Refusal as refusal:
            retries.pause(refusal)
