"""Load on loopback: wrk and h2load where requests are cheap, and our own where each must be counted."""

import asyncio
import re
import struct
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import grpc
import uvloop

from benchmarks.server.servers import INFER, Server
from hack.host import Problem, run
from hack.programs import program

CONNECTIONS = 16

_MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def repeat_http(server: Server, body: bytes, headers: Mapping[str, str], seconds: int) -> int:
    """How many were answered."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "body").write_bytes(body)
        script = Path(folder) / "post.lua"
        script.write_text(f'wrk.method = "POST"\nwrk.body = io.open("{folder}/body", "rb"):read("*a")\n')
        printed = run(
            *(program("wrk"), "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout=30s", "-s", script),
            *(f"-H{name}: {value}" for name, value in headers.items()),
            f"http://127.0.0.1:{server.port}{INFER}",
        )
    found = re.search(r"(\d+) requests in", printed)
    if not found or "Non-2xx" in printed or "Socket errors" in printed:
        raise Problem(f"requests failed:\n{printed}")
    return int(found[1])


def repeat_grpc(server: Server, message: bytes, count: int, connections: int = 1) -> int:
    address = f"127.0.0.1:{server.grpc_port}"
    # h2load cannot see gRPC's status, so a real client first proves that this message gets an answer.
    with grpc.insecure_channel(address) as channel:
        channel.unary_unary(_MODEL_INFER)(message, wait_for_ready=True, timeout=30)
    with tempfile.NamedTemporaryFile() as body:
        Path(body.name).write_bytes(struct.pack(">BI", 0, len(message)) + message)
        printed = run(
            *(program("h2load"), f"-c{connections}", f"-m{CONNECTIONS // connections}"),
            *(f"-n{count}", "-d", body.name),
            *(
                "-H",
                "content-type: application/grpc",
                "-H",
                "te: trailers",
                f"http://{address}{_MODEL_INFER}",
            ),
        )
    # A failed call carries no data, and an answer at least its five bytes of framing.
    found = re.search(r"(\d+) succeeded.*\((\d+)\) data", printed, re.DOTALL)
    if not found or int(found[1]) != count or int(found[2]) < 5 * count or int(found[2]) % count:
        raise Problem(f"calls failed:\n{printed}")
    return count


async def _post(connection: _Connection, body: bytes) -> int:
    reader, writer = connection
    head = f"POST {INFER} HTTP/1.1\r\nHost: model\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    reply = (await reader.readuntil(b"\r\n\r\n")).lower()
    await reader.readexactly(int(reply.partition(b"content-length:")[2].split()[0]))
    return int(reply[9:12])


def send_each(server: Server, bodies: Sequence[bytes]) -> int:
    """Every body once, so that all servers do exactly the same work."""
    remaining = iter(bodies)

    async def caller() -> None:
        connection = await asyncio.open_connection("127.0.0.1", server.port)
        for body in remaining:
            if (status := await _post(connection, body)) != 200:
                raise Problem(f"a request got status {status}")
        connection[1].close()

    async def callers() -> None:
        await asyncio.gather(*(caller() for _ in range(CONNECTIONS)))

    uvloop.run(callers())
    return len(bodies)


def send_at_rate(
    server: Server, bodies: Sequence[bytes], rate: float, seconds: int
) -> tuple[Counter[int], list[float]]:
    """On a schedule, however slow the answers are. Gives the statuses (0 is a broken connection), and the
    server's megabytes each second."""
    statuses: Counter[int] = Counter()
    megabytes: list[float] = []
    idle: list[_Connection] = []

    async def call(body: bytes) -> None:
        try:
            connection = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", server.port)
            status = await _post(connection, body)
            idle.append(connection)
        except (OSError, asyncio.IncompleteReadError):
            status = 0
        statuses[status] += 1

    async def schedule() -> None:
        start, sent = time.monotonic(), 0
        calls: set[asyncio.Task[None]] = set()
        while (elapsed := time.monotonic() - start) < seconds:
            # After a stall of our own, catch up gradually rather than open thousands of connections.
            while sent < elapsed * rate and len(calls) < 800:
                task = asyncio.create_task(call(bodies[sent % len(bodies)]))
                calls.add(task)
                task.add_done_callback(calls.discard)
                sent += 1
            if elapsed > len(megabytes):
                megabytes.append(server.megabytes())
            await asyncio.sleep(0.001)
        await asyncio.gather(*calls)
        for _, writer in idle:
            writer.close()

    uvloop.run(schedule())
    return statuses, megabytes
