"""The store's only listener: it checks the caller, then streams to and from the registry."""

import hashlib
import logging
import re
from contextlib import nullcontext
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from quantfleet_api.jobs import STORE_TOKEN_HEADER
from quantfleet_operator.store.callers import Callers
from quantfleet_operator.store.disk import RegistryDisk
from quantfleet_operator.store.pushes import Pushes
from quantfleet_operator.store.quota import OverQuota, Quota

log = logging.getLogger(__name__)

_ROUTE = re.compile(
    r"/v2/(?P<repository>[a-z0-9][-a-z0-9]*)/"
    r"(manifests/\w[-.:\w]*|blobs/(?P<blob>sha256:[0-9a-f]{64})|blobs/uploads/[-0-9a-f]*|tags/list)",
    re.ASCII,
)
_READS = ("GET", "HEAD")
_WRITES = ("POST", "PUT", "PATCH")
_REQUEST_HEADERS = ("Accept", "Content-Length", "Content-Range", "Content-Type", "Range")
_RESPONSE_HEADERS = (
    *("Content-Length", "Content-Range", "Content-Type", "Location", "Range"),
    *("Docker-Content-Digest", "Docker-Distribution-Api-Version", "Docker-Upload-Uuid"),
)


@dataclass
class Proxy:
    disk: RegistryDisk
    callers: Callers
    pushes: Pushes
    quota: Quota
    session: aiohttp.ClientSession

    def application(self) -> web.Application:
        application = web.Application()
        application.router.add_get("/healthz", self._health)
        application.router.add_route("*", "/{path:.*}", self._admit)
        return application

    async def _health(self, _: web.Request) -> web.Response:
        try:
            async with self.session.get(f"{self.disk.url}/v2/") as answer:
                return web.Response(status=answer.status)
        except aiohttp.ClientError:
            return _error(503, "UNAVAILABLE", "the registry is not running")

    async def _admit(self, request: web.Request) -> web.StreamResponse:
        token = request.headers.get(STORE_TOKEN_HEADER) or request.headers.get("Authorization", "")
        try:
            caller = await self.callers.identify(token.removeprefix("Bearer ")) if token else None
        except ConnectionError as error:
            return _error(503, "UNAVAILABLE", f"cannot check the token: {error}")
        if caller is None:
            return _error(
                401, "UNAUTHORIZED", "send a service account token for one of the store's audiences"
            )
        route = _ROUTE.fullmatch(request.rel_url.raw_path)
        if not route or route["repository"] != caller.namespace:
            return _error(403, "DENIED", f"this token opens only the repository {caller.namespace}")
        if request.method not in _READS + (_WRITES if caller.may_write else ()):
            return _error(403, "DENIED", f"this token does not allow {request.method}")
        # A writer's reads count too: it skips a blob that it has just seen.
        async with self.pushes.request() if caller.may_write else nullcontext():
            if request.method in _READS:
                return await self._forward(request, caller.namespace, route["blob"])
            return await self._write(request, caller.namespace)

    async def _write(self, request: web.Request, repository: str) -> web.StreamResponse:
        try:
            async with self.quota.room_for(repository, request.content_length if request.body_exists else 0):
                return await self._forward(request, repository, None)
        except OverQuota as refusal:
            # A client that is cut off while it sends would never read why.
            await request.release()
            return _error(507, "DENIED", str(refusal))

    async def _forward(self, request: web.Request, repository: str, blob: str | None) -> web.StreamResponse:
        # A POST's query or form could mount a blob from another namespace's repository.
        bare = request.method == "POST"
        try:
            answer = await self.session.request(
                request.method,
                self.disk.url + request.rel_url.raw_path,
                params=None if bare else request.query,
                headers=[(h, v) for h in _REQUEST_HEADERS if not bare for v in request.headers.getall(h, ())],
                data=request.content if request.body_exists and not bare else None,
                allow_redirects=False,
            )
        except aiohttp.ClientError as error:
            return _error(503, "UNAVAILABLE", f"the registry did not answer: {type(error).__name__}")
        async with answer:
            if "/manifests/" in request.path and answer.ok:
                self.disk.mark_needed(repository, answer.headers.get("Docker-Content-Digest", ""))
            headers = {name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers}
            response = web.StreamResponse(status=answer.status, headers=headers)
            await response.prepare(request)
            hasher = hashlib.sha256()
            async for chunk in answer.content.iter_any():
                hasher.update(chunk)
                await response.write(chunk)
        if (
            blob
            and (request.method, answer.status) == ("GET", 200)
            and blob != f"sha256:{hasher.hexdigest()}"
        ):
            log.error("Discarding the corrupt blob %s", blob)
            self.disk.discard_blob(blob)
        return response


def _error(status: int, code: str, message: str) -> web.Response:
    return web.json_response({"errors": [{"code": code, "message": message}]}, status=status)
