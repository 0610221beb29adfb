"""SIGTERM for one of two servers, under callers of every kind."""

import asyncio
import subprocess
from collections import Counter
from dataclasses import dataclass

from benchmarks.server.family import children_of, kibibytes
from benchmarks.server.faults import callers, models


@dataclass(frozen=True)
class Started:
    process: "subprocess.Popen[bytes]"
    port: int
    grpc_port: int

    def peak_mib(self) -> int:
        """With several processes, as if their peaks had met. The libraries that they share count once."""
        pid = self.process.pid
        others = sum(kibibytes(child, "VmHWM") - kibibytes(child, "RssFile") for child in children_of(pid))
        return (kibibytes(pid, "VmHWM") + others) >> 10


async def stop_under_load(first: Started, second: Started, each: int) -> dict[str, callers.Outcomes]:
    """Both serve the `wide` model. Callers that stay return to the first for as long as it listens."""
    routed, staying, over_rest = (Counter[str]() for _ in range(3))
    message, request = models.over_grpc(1, 1), models.over_rest(1, 1)
    service = callers.Service(first.grpc_port)
    async with service.listening() as port:
        calls = [
            *(callers.unary([port], message, routed, pause=0.02 * n) for n in range(each)),
            *(callers.unary([first.grpc_port, second.grpc_port], message, staying) for _ in range(each)),
            *(callers.rest(lambda: first.port, request, over_rest) for _ in range(each)),
        ]
        tasks = [asyncio.create_task(call) for call in calls]
        while not (routed and staying and over_rest):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        service.current = second.grpc_port
        first.process.terminate()
        await asyncio.to_thread(first.process.wait, 60)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    # No request was sent on such a connection: this is how a caller that stays learns to go elsewhere.
    del over_rest[ConnectionRefusedError.__name__]
    return {"gRPC through a Service": routed, "gRPC that stays": staying, "REST that stays": over_rest}
