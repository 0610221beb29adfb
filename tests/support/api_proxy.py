"""A proxy before the real API server, which lets a test decide the fate of each request for one path."""

import asyncio
import json
import queue
import ssl
import threading
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

ROOT = "/clusters/test"
"""The proxy's address has a path, as Rancher's has."""


@contextmanager
def in_thread(kube, context):
    """Holds an asynchronous context open, in a loop of its own on the cluster's network."""
    entered, leave = Future(), threading.Event()

    async def hold():
        try:
            async with context as value:
                entered.set_result(value)
                await asyncio.to_thread(leave.wait)
        except Exception as error:
            errors.append(error)
            if not entered.done():
                entered.set_exception(error)

    errors, thread = [], threading.Thread(target=asyncio.run, args=[hold()], daemon=True)
    with kube.network():
        thread.start()
    try:
        yield entered.result()
    finally:
        leave.set()
        thread.join()
    assert errors == []


class ApiProxy:
    """A list has one object a page, and a watch lasts a second. Other paths pass at once."""

    def __init__(self, kube, held_path=None):
        kubeconfig = json.loads(kube.kubeconfig.read_text())
        self.token = kubeconfig["users"][0]["user"]["token"]
        self.hangs_up = False
        self.url = None
        self._server = kubeconfig["clusters"][0]["cluster"]["server"]
        self._tls = ssl.create_default_context(cafile=kube.instance.state / "tls.crt")
        self._held_path = held_path
        self._held = queue.Queue()
        self._next = None

    def waiting(self):
        """What the next request asks for: a `list`, `more` of one, or a watch from this version."""
        self._next = self._next or self._held.get(timeout=60)
        query = self._next[0]
        return (
            int(query["resourceVersion"]) if "watch" in query else "more" if "continue" in query else "list"
        )

    def release(self, answer=None):
        """Answers that request with a status, a text, or by default what the API server says."""
        self.waiting()
        (_, verdict), self._next = self._next, None
        verdict.set_result(answer)

    def answer(self, answer=None):
        """The same, and returns what is asked next."""
        self.release(answer)
        return self.waiting()

    def pass_list(self):
        assert self.waiting() == "list"
        while self.answer() == "more":
            pass

    @asynccontextmanager
    async def running(self):
        application = web.Application()
        application.router.add_route("*", ROOT + "/{path:.*}", self._handle)
        connector = aiohttp.TCPConnector(ssl=self._tls)
        async with (
            aiohttp.ClientSession(connector=connector) as self._session,
            TestServer(application) as server,
        ):
            self.url = str(server.make_url(ROOT))
            yield self

    async def _handle(self, request):
        path, answer = request.path.removeprefix(ROOT), None
        if path == self._held_path:
            self._held.put((request.query, verdict := Future()))
            answer = await asyncio.wrap_future(verdict)
        if isinstance(answer, int):
            return web.json_response({"kind": "Status", "message": "no"}, status=answer)
        if answer is not None:
            return web.Response(text=answer, content_type="application/json")
        query = {**request.query, **({"timeoutSeconds": 1} if "watch" in request.query else {"limit": 1})}
        headers = {"Authorization": request.headers["Authorization"]}
        async with self._session.get(self._server + path, params=query, headers=headers) as real:
            response = web.StreamResponse(status=real.status, headers={"Content-Type": real.content_type})
            if self.hangs_up:
                response.force_close()
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in real.content.iter_any():
                    await response.write(chunk)
                await response.write_eof()
            return response
