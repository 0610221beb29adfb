"""Whether the engine that is running now computes what the gate scored."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

import msgspec

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.llm_server import GENERATED_TOKENS_METRIC
from quantfleet_api.spec.server import SelfCheck
from quantfleet_runtime.llm_serving.engine import Engine
from quantfleet_runtime.targets.rngd.self_check import Prompt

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


class _Choice(msgspec.Struct):
    token_ids: list[int]


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


class Watch:
    """An engine that fails its first check ends `run`. One that fails later only takes no traffic."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        prompts: Sequence[Prompt],
        options: SelfCheck,
        on_started: Callable[[], None],
    ) -> None:
        self.passing = False
        self._engine, self._name, self._prompts, self._options = engine, name, prompts, options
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
        for number, prompt in enumerate(self._prompts, start=1):
            which = f"self-check prompt {number} of {len(self._prompts)}"
            status, body = await self._complete(prompt)
            try:
                tokens = msgspec.json.decode(body, type=_Completion).choices[0].token_ids
            except msgspec.DecodeError:
                said = body[:300].decode(errors="replace")
                raise Failure(
                    Cause.SELF_CHECK_FAILED, f"{which} was answered with {status}: {said}"
                ) from None
            if (distance := prompt.distance(tokens)) > self._options.tolerance:
                raise Failure(
                    Cause.SELF_CHECK_FAILED,
                    f"{which} is {distance:.3f} away from the tokens recorded at build time, and "
                    f"serving.selfCheck.tolerance is {self._options.tolerance:g}: this device does not "
                    "compute what the gate scored. Check the node and the kernels, or raise the tolerance "
                    "if the difference is acceptable",
                )

    async def _complete(self, prompt: Prompt) -> tuple[int, bytes]:
        """A prompt may queue behind traffic for long. Only an engine that generates nothing is hung."""
        request = {
            "model": self._name,
            "prompt": prompt.tokens,
            "max_tokens": len(prompt.steps),
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            # What is left unset comes from the model's generation_config.json.
            "repetition_penalty": 1,
            "stop": [],
            "stop_token_ids": [],
        }
        generated = await self._generated(_PATIENCE_SECONDS)
        asking = asyncio.create_task(self._engine.post("/v1/completions", request))
        try:
            while not (await asyncio.wait([asking], timeout=self._options.timeout_seconds))[0]:
                # furiosa-llm tokenizes on its event loop, so under load even its metrics come late.
                patience = _PATIENCE_SECONDS + self._options.timeout_seconds
                before, generated = generated, await self._generated(patience)
                if generated in (None, before) and not asking.done():
                    raise Failure(
                        Cause.SELF_CHECK_FAILED,
                        f"the engine has generated nothing for over {self._options.timeout_seconds} s; "
                        "check the device, or raise serving.selfCheck.timeoutSeconds for a slow model",
                    )
            return asking.result()
        finally:
            asking.cancel()

    async def _generated(self, seconds: float) -> list[bytes] | None:
        page = await self._engine.get("/metrics", seconds)
        name = GENERATED_TOKENS_METRIC.encode()
        return None if page is None else sorted(line for line in page.splitlines() if line.startswith(name))
