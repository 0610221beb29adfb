"""Reads the metrics pages that a rollout asks for. The pods are a tenant's, so trust none of them."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import aiohttp

from quantfleet_operator.kube.naming import Key

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_LARGEST_PAGE = 1 << 20
_FRESH_SECONDS = 1
"""A page that changes at every read would otherwise drive reconciles as fast as they can go."""


@dataclass
class _Order:
    urls: Mapping[str, str]
    pages: dict[str, str] = field(default_factory=dict)
    read_at: float | None = None


class Scraper:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._orders: dict[Key, _Order] = {}

    def has_order(self, key: Key) -> bool:
        return key in self._orders

    def order(self, key: Key, urls: Mapping[str, str]) -> None:
        if not urls:
            self._orders.pop(key, None)
        elif key not in self._orders or self._orders[key].urls != urls:
            self._orders[key] = _Order(urls)

    async def pages(self, key: Key) -> dict[str, str]:
        order = self._orders.get(key)
        if order is None:
            return {}
        if order.read_at is None or time.monotonic() - order.read_at > _FRESH_SECONDS:
            pages = await asyncio.gather(*map(self._read, order.urls.values()))
            order.pages = {pod: page for pod, page in zip(order.urls, pages, strict=True) if page is not None}
            order.read_at = time.monotonic()
        return order.pages

    async def _read(self, url: str) -> str | None:
        page = bytearray()
        try:
            async with self._session.get(url, timeout=_TIMEOUT, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    page += chunk
                    if len(page) > _LARGEST_PAGE:
                        return None
                return page.decode(errors="replace") if response.status == 200 else None
        except (aiohttp.ClientError, OSError):
            return None
