"""Leader election. The `kubernetes` client's own lets two candidates lead on a stalled connection.

A leader may start a write for `_WRITE_SECONDS` after it *sent* its last good renewal, and a write
takes at most `REQUEST_SECONDS`. A rival waits for the sum, counted on its own clock from when it
*saw* that renewal. So their writes cannot overlap, and their clocks need not agree.
"""

import asyncio
import contextlib
import logging
import time

from quantfleet_operator.kube.client import REQUEST_SECONDS, ApiError, Client
from quantfleet_operator.kube.clock import timestamp_of
from quantfleet_operator.kube.kinds import LEASE
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.settings import Election

logger = logging.getLogger(__name__)

_WRITE_SECONDS = 10
_LEASE_SECONDS = _WRITE_SECONDS + REQUEST_SECONDS
_PERIOD_SECONDS = 2


class Lease:
    def __init__(self, client: Client, election: Election, identity: str) -> None:
        self._client = client
        self._election = election
        self._identity = identity
        self._lease: KubeObject | None = None
        self._changed_at = 0.0
        self._held_until = 0.0

    def held(self) -> bool:
        return time.monotonic() < self._held_until

    async def run(self) -> None:
        while True:
            try:
                await self._contend()
            except ApiError as error:
                if error.stale:
                    self._held_until = 0.0
                logger.warning("Could not take or renew the Lease: %s", error)
            await asyncio.sleep(_PERIOD_SECONDS)

    async def release(self) -> None:
        """Lets a standby take over at once. Call it only when no write is in flight."""
        held, self._held_until = self.held(), 0.0
        with contextlib.suppress(ApiError):
            lease = await self._read() if held else None
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._client.replace(
                    LEASE, {**lease, "spec": {**lease["spec"], "holderIdentity": None}}
                )

    async def _read(self) -> KubeObject | None:
        return await self._client.get(LEASE, self._election.namespace, self._election.name)

    async def _contend(self) -> None:
        if not self.held():
            lease = await self._read()
            if lease != self._lease:
                self._lease, self._changed_at = lease, time.monotonic()
            if lease:
                taken = lease["spec"].get("holderIdentity") not in (None, "", self._identity)
            else:
                # Whoever held a Lease that was seen and then deleted may still be writing.
                taken = self._changed_at > 0
            if taken and time.monotonic() < self._changed_at + _LEASE_SECONDS:
                return
        sent = time.monotonic()
        write = self._client.replace if self._lease else self._client.create
        self._lease = await write(LEASE, self._claim())
        self._held_until = sent + _WRITE_SECONDS

    def _claim(self) -> KubeObject:
        now = timestamp_of(time.time(), "microseconds")
        metadata = self._lease["metadata"] if self._lease else self._election.as_dict()
        spec = dict(self._lease["spec"]) if self._lease else {}
        if spec.get("holderIdentity") != self._identity:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {"holderIdentity": self._identity, "leaseDurationSeconds": _LEASE_SECONDS, "renewTime": now}
        return {"apiVersion": LEASE.api_version, "kind": LEASE.name, "metadata": metadata, "spec": spec}
