"""Whether the engine that is running now passes its self-check."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

import msgspec

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.server import SelfCheck
from quantfleet_runtime.llm_serving.checks import Check
from quantfleet_runtime.llm_serving.engine import Engine

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
"""No engine restarts as fast as this, so no request reaches one that has not been checked."""
_PAUSE_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0


class _Model(msgspec.Struct):
    created: int
    """When the engine started, which tells one run of it from the next."""


class _Models(msgspec.Struct):
    data: tuple[_Model]


class Watch:
    """An engine that fails its first check ends `run`. One that fails later only takes no traffic."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        checks: Sequence[Check],
        options: SelfCheck,
        on_started: Callable[[], None],
    ) -> None:
        self.passing = False
        self._engine, self._name, self._checks, self._options = engine, name, checks, options
        self._on_started = on_started
        self._due = 0.0

    def check_soon(self) -> None:
        self._due = min(self._due, time.monotonic() + _PAUSE_SECONDS)

    async def run(self) -> None:
        while True:
            if (started := await self._started()) is None:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            tasks = [asyncio.create_task(self._check_for_ever()), asyncio.create_task(self._outlive(started))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if tasks[1] not in done:
                    tasks[0].result()
                _log.warning("The engine has stopped")
            finally:
                self.passing = False
                for task in tasks:
                    task.cancel()

    async def _started(self) -> int | None:
        if await self._engine.get("/health", _PATIENCE_SECONDS) is None:
            return None
        return await self._identity(_PATIENCE_SECONDS)

    async def _identity(self, seconds: float | None = None) -> int | None:
        page = await self._engine.get("/v1/models", seconds)
        try:
            return msgspec.json.decode(page or b"", type=_Models).data[0].created
        except msgspec.DecodeError:
            return None

    async def _outlive(self, started: int) -> None:
        """Waits however long an answer takes: a slow engine is the self-check's to judge."""
        while await self._identity() == started:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def _check_for_ever(self) -> None:
        first = True
        while True:
            try:
                await self._check()
            except OSError:  # The engine is going, or dropped one connection. The next try tells which.
                self.passing = False
            except Failure as failure:
                if first:
                    raise
                if self.passing:
                    _log.error("The self-check failed: %s", failure)
                self.passing = False
            else:
                if first:
                    self._on_started()
                elif not self.passing:
                    _log.info("The self-check passes again")
                self.passing, first = True, False
            self._due = time.monotonic() + (
                self._options.interval_seconds if self.passing else _PAUSE_SECONDS
            )
            while time.monotonic() < self._due:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)

    async def _check(self) -> None:
        for number, check in enumerate(self._checks, start=1):
            status, body = await self._ask(check)
            try:
                fault = check.fault(body)
            except msgspec.DecodeError:
                fault = f"was answered with {status}: {body[:300].decode(errors='replace')}"
            if fault:
                which = f"self-check prompt {number} of {len(self._checks)}"
                raise Failure(Cause.SELF_CHECK_FAILED, f"{which} {fault}")

    async def _ask(self, check: Check) -> tuple[int, bytes]:
        """A prompt may queue behind traffic for long. Only an engine that generates nothing is hung."""
        generated = await self._generated(check, _PATIENCE_SECONDS)
        asking = asyncio.create_task(self._engine.post(check.path, {"model": self._name, **check.request}))
        try:
            while not (await asyncio.wait([asking], timeout=self._options.timeout_seconds))[0]:
                # furiosa-llm tokenizes on its event loop, so under load even its metrics come late.
                patience = _PATIENCE_SECONDS + self._options.timeout_seconds
                before, generated = generated, await self._generated(check, patience)
                if generated in (None, before) and not asking.done():
                    raise Failure(
                        Cause.SELF_CHECK_FAILED,
                        f"the engine has generated nothing for over {self._options.timeout_seconds} s; "
                        "check the device, or raise serving.selfCheck.timeoutSeconds for a slow model",
                    )
            return asking.result()
        finally:
            asking.cancel()

    async def _generated(self, check: Check, seconds: float) -> list[bytes] | None:
        page = await self._engine.get("/metrics", seconds)
        name = check.progress_metric.encode()
        return None if page is None else sorted(line for line in page.splitlines() if line.startswith(name))
