"""What a process needs of the server's others."""

from collections.abc import Callable
from typing import NamedTuple

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.metrics import Metrics

Run = Callable[[Tensors], Tensors]


class Activity(NamedTuple):
    """What decides when a stopping server closes its ports, which its processes must do together."""

    last_arrival: float
    listening: bool


class Group:
    """A server of one process. The owner and the fronts of a larger one each override this."""

    size = 1

    def budget(self, timeout: float) -> Budget:
        """This process's share."""
        return Budget.of_container(timeout)

    def in_turn(self, run: Run) -> Run:
        """The model's `run`, as this process's workers must call it."""
        return run

    async def render(self, own: Metrics) -> bytes:
        """The whole server's metrics."""
        return own.render()

    def activity(self, own: Activity) -> Activity:
        """The whole server's."""
        return own

    async def attend(self, own: Metrics) -> None:
        """Runs from when this process listens until it is cancelled."""

    def pass_on(self, signal: int) -> None:
        """This process was told to stop."""

    async def finish(self, seconds: float) -> None:
        """This process has answered its last request."""


ALONE = Group()
