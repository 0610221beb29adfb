"""A small client of the test cluster's API server. kubectl would cost a process for each request."""

import json
import threading
from collections.abc import Iterator
from typing import Any

import urllib3

from hack.host import Problem
from hack.testbed.instance import Instance
from quantfleet_operator.kube.kinds import Kind

KubeObject = dict[str, Any]


class Api:
    def __init__(self, instance: Instance) -> None:
        kubeconfig = json.loads(instance.kubeconfig.read_text())
        self._instance = instance
        self._server = kubeconfig["clusters"][0]["cluster"]["server"]
        self._headers = {"Authorization": f"Bearer {kubeconfig['users'][0]['user']['token']}"}
        self._pool = urllib3.PoolManager(ca_certs=str(instance.state / "tls.crt"), maxsize=16, retries=False)

    def get(self, kind: Kind, namespace: str | None, name: str) -> KubeObject:
        return self.send("GET", kind.path(namespace, name))

    def items(self, kind: Kind, namespace: str | None = None, query: str = "") -> list[KubeObject]:
        return list(self.send("GET", f"{kind.path(namespace)}?{query}")["items"])

    def create(self, kind: Kind, obj: KubeObject) -> KubeObject:
        typed = {"apiVersion": kind.api_version, "kind": kind.name, **obj}
        return self.send("POST", kind.path(obj["metadata"].get("namespace")), typed)

    def patch(self, kind: Kind, namespace: str | None, name: str, patch: KubeObject) -> KubeObject:
        """`name` may end in a subresource, as in `a/status`."""
        return self.send("PATCH", kind.path(namespace, name), patch)

    def delete(self, kind: Kind, namespace: str | None, name: str, **options: object) -> None:
        self.send("DELETE", kind.path(namespace, name), {"propagationPolicy": "Background", **options})

    def send(self, method: str, path: str, body: KubeObject | None = None) -> KubeObject:
        answer: KubeObject = self._request(method, path, body).json()
        return answer

    def watch(self, kind: Kind, stop: threading.Event) -> Iterator[tuple[str, KubeObject]]:
        """Everything that exists and then each change, starting over whenever the watch breaks."""
        while not stop.is_set():
            try:
                path = f"{kind.path()}?watch=true&labelSelector={kind.selector or ''}"
                rest = b""
                for chunk in self._request("GET", path, None, stream=True).stream(1 << 16):
                    *lines, rest = (rest + chunk).split(b"\n")
                    for event in map(json.loads, lines):
                        if stop.is_set():
                            return
                        if event["type"] != "ERROR":
                            yield event["type"], event["object"]
            except (Problem, urllib3.exceptions.HTTPError):
                stop.wait(0.5)

    def _request(
        self, method: str, path: str, body: KubeObject | None, stream: bool = False
    ) -> urllib3.BaseHTTPResponse:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            with self._instance.network():
                response = self._pool.request(
                    method,
                    self._server + path,
                    body=None if body is None else json.dumps(body),
                    headers={**self._headers, "Content-Type": content_type},
                    preload_content=not stream,
                    timeout=urllib3.Timeout(connect=10, read=None if stream else 90),
                )
        except urllib3.exceptions.HTTPError as error:
            raise Problem(f"{method} {path}: {error}") from None
        if response.status >= 300:
            raise Problem(f"{method} {path}: {response.status} {response.data.decode()[:500]}")
        return response
