"""A seeded sample of a stream, in memory that depends on the sample's size alone."""

import heapq
import random
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Reservoir(Generic[Item]):
    """Gives each position a seeded key and keeps the smallest, so a larger sample extends a smaller one."""

    def __init__(self, size: int, seed: int) -> None:
        self.seen = 0
        self._size = size
        # Python promises that random() repeats for a seed in every version; shuffle() and sample() may not.
        self._next_key = random.Random(seed).random
        self._heap: list[tuple[float, int, Item]] = []

    def offer(self, item: Item) -> None:
        self.seen += 1
        key = -self._next_key()
        if len(self._heap) < self._size:
            heapq.heappush(self._heap, (key, self.seen, item))
        elif key > self._heap[0][0]:
            heapq.heapreplace(self._heap, (key, self.seen, item))

    def in_order(self) -> list[Item]:
        return [item for _, _, item in sorted(self._heap, reverse=True)]
