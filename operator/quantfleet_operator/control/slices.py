"""Reads the ResourceSlices of Furiosa's DRA driver: one list for all, and none while no resource claims."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from http import HTTPStatus

from quantfleet_api.devices import DRA_DRIVER
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.kinds import SLICE
from quantfleet_operator.kube.naming import Key
from quantfleet_operator.plan.rollouts.claims import Stock, stock_of, stocked
from quantfleet_operator.plan.rollouts.node_list import NodeList

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 5
"""Well within the time for which a node may lose its devices and keep its replica."""
_UNREADABLE: dict[int, str] = {
    HTTPStatus.NOT_FOUND: f"the cluster does not serve {SLICE.api_version}. Upgrade Kubernetes to 1.34",
    HTTPStatus.FORBIDDEN: "the operator may not list ResourceSlices. Give it the chart's ClusterRole",
}


class Slices:
    def __init__(self, client: Client, wake: Callable[[Key], None]) -> None:
        self._client = client
        self._wake = wake
        self._stock: Stock = {}
        self._read_at = -math.inf
        self._reading = asyncio.Lock()
        self._stocked: tuple[NodeList, NodeList] | None = None
        self.followers: set[Key] = set()
        self.unreadable: str | None = None
        """Why the cluster gives no slices and what to do, if waiting is no use."""

    async def follow(self, working: asyncio.Event) -> None:
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            try:
                if self.followers and working.is_set():
                    await self.refresh(0)
            except ApiError as error:
                logger.warning("Could not list %s: %s", SLICE.plural, error)

    async def refresh(self, older_than: float = 3 * _PERIOD_SECONDS) -> None:
        """A transient error is raised, since it must not be taken for nodes that have lost their devices."""
        async with self._reading:
            if time.monotonic() - self._read_at < older_than:
                return
            try:
                slices, unreadable = await self._client.select(SLICE, "", f"spec.driver={DRA_DRIVER}"), None
            except ApiError as error:
                if error.status not in _UNREADABLE:
                    raise
                slices, unreadable = [], _UNREADABLE[error.status]
            stock, self._read_at = stock_of(slices), time.monotonic()
            if (stock, unreadable) != (self._stock, self.unreadable):
                self._stock, self.unreadable, self._stocked = stock, unreadable, None
                for key in self.followers:
                    self._wake(key)

    def added_to(self, nodes: NodeList) -> NodeList:
        if self._stocked is None or self._stocked[0] is not nodes:
            self._stocked = nodes, NodeList(stocked(node, self._stock) for node in nodes)
        return self._stocked[1]
