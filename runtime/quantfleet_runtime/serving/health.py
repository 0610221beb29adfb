"""Whether the engine still computes what the gate scored, with or without traffic."""

import logging
import threading
from typing import Protocol

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.server import SelfCheck
from quantfleet_runtime.serving.model import Model
from quantfleet_runtime.tasks.self_check import verify

_log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0
"""The least time between two checks, however many requests fail."""


class EngineHealth(Protocol):
    def failure(self) -> Failure | None: ...

    def check_soon(self) -> None: ...


class Health:
    def __init__(self, model: Model, options: SelfCheck) -> None:
        self._model = model
        self._options = options
        self._failure: Failure | None = None
        self._checked = threading.Event()
        self._due = threading.Event()
        self._stopped = threading.Event()
        # A daemon, because a call into a hung engine never returns.
        self._thread = threading.Thread(target=self._watch, name="self-check", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def require_first_check(self) -> None:
        while not self._checked.wait(0.1) and self.failure() is None:
            pass
        if failure := self.failure():
            raise failure

    def failure(self) -> Failure | None:
        if self._model.longest_run() > self._options.timeout_seconds:
            return Failure(
                Cause.SELF_CHECK_FAILED,
                f"the engine has not answered for over {self._options.timeout_seconds} s; check the device, "
                "or raise serving.selfCheck.timeoutSeconds if the model is that slow",
            )
        return self._failure

    def check_soon(self) -> None:
        self._due.set()

    def stop(self) -> None:
        self._stopped.set()
        self._due.set()
        self._thread.join(_PAUSE_SECONDS)

    def _watch(self) -> None:
        while not self._stopped.is_set():
            self._check()
            if not self._checked.is_set() and self._failure is None:
                # On this thread, so that a hang is noticed here too.
                self._model.confirm_batch_axis()
            self._checked.set()
            self._stopped.wait(_PAUSE_SECONDS)
            if self._failure is None and not self._stopped.is_set():
                self._due.wait(self._options.interval_seconds - _PAUSE_SECONDS)
            self._due.clear()

    def _check(self) -> None:
        model = self._model
        try:
            verify(model.artifact, model.task, model.run, self._options.tolerance)
        except Failure as failure:
            if self._failure is None and self._checked.is_set():
                _log.error("The self-check failed: %s", failure)
            self._failure = failure
        else:
            if self._failure is not None:
                _log.info("The self-check passes again")
            self._failure = None
