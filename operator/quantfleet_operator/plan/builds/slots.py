"""The limit on concurrent builds, shared fairly between namespaces.

Nothing here is stored: a new leader counts the Jobs that exist, and the rest queue again.
"""

from collections import Counter
from collections.abc import Callable

from quantfleet_operator.kube.naming import Key


class Slots:
    def __init__(self, limit: int, on_granted: Callable[[Key], None]) -> None:
        self._limit = limit
        self._on_granted = on_granted
        self._holders: set[Key] = set()
        # Both levels keep their order: namespaces take turns, and each is first come, first served.
        self._waiting: dict[str, dict[Key, None]] = {}

    @property
    def running(self) -> int:
        return len(self._holders)

    @property
    def queued(self) -> int:
        return sum(map(len, self._waiting.values()))

    def open_to(self, key: Key) -> bool:
        return key in self._holders or len(self._holders) < self._limit

    def hold(self, key: Key) -> None:
        """For a Job that already runs, whether or not there is room."""
        self._leave_queue(key)
        self._holders.add(key)

    def request(self, key: Key) -> None:
        if self.open_to(key):
            self.hold(key)
        else:
            self._waiting.setdefault(key.namespace, {})[key] = None

    def release(self, key: Key) -> None:
        self._leave_queue(key)
        self._holders.discard(key)
        while self._waiting and len(self._holders) < self._limit:
            held = Counter(holder.namespace for holder in self._holders)
            namespace = min(self._waiting, key=held.__getitem__)
            self._waiting[namespace] = self._waiting.pop(namespace)
            granted = next(iter(self._waiting[namespace]))
            self.hold(granted)
            self._on_granted(granted)

    def _leave_queue(self, key: Key) -> None:
        if queue := self._waiting.get(key.namespace):
            queue.pop(key, None)
            if not queue:
                del self._waiting[key.namespace]
