"""A seeded sample of a stream, in memory that depends on the sample's size alone.

An item's key comes from its content, so the same items give the same sample in any order.
"""

import hashlib
import heapq
from typing import Generic, TypeVar

Item = TypeVar("Item")


def sampling_key(content: bytes | str, seed: int = 0) -> int:
    data = content if isinstance(content, bytes) else content.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(b"%d " % seed + data, digest_size=16).digest(), "big")


class Reservoir(Generic[Item]):
    """Keeps one item for each of the smallest keys, so a larger sample extends a smaller one."""

    def __init__(self, size: int) -> None:
        self.overflowed = False
        self._size = size
        self._items: dict[int, Item] = {}
        self._negated_keys: list[int] = []

    def offer(self, key: int, item: Item) -> Item | None:
        """What is now kept under the key: this item, an earlier one, or nothing."""
        if key in self._items:
            return self._items[key]
        if len(self._items) < self._size:
            heapq.heappush(self._negated_keys, -key)
        else:
            self.overflowed = True
            if key > self.largest_key:
                return None
            del self._items[-heapq.heapreplace(self._negated_keys, -key)]
        self._items[key] = item
        return item

    @property
    def largest_key(self) -> int:
        return -self._negated_keys[0]

    def in_order(self) -> list[Item]:
        return [self._items[key] for key in sorted(self._items)]
