"""An admission webhook that stands in for OpenShift's `restricted-v2` and for a mesh's classic sidecar."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.tls import server_context

ASSIGNED = 1_000_680_000
_NAME = "company.quantfleet.test"


def _answer(pod):
    spec = pod["spec"]
    holders = (spec, *spec.get("initContainers", ()), *spec["containers"])
    if any(holder.get("securityContext", {}).keys() & {"runAsUser", "fsGroup"} for holder in holders):
        return {"allowed": False, "status": {"message": "the user and the group are not the pod's to choose"}}
    identity = {"runAsUser": ASSIGNED, "fsGroup": ASSIGNED}
    patch = [{"op": "add", "path": "/spec/securityContext", "value": spec["securityContext"] | identity}]
    if spec["restartPolicy"] == "Never":
        sidecar = {key: spec["containers"][0][key] for key in ("image", "securityContext")}
        sidecar |= {"name": "mesh", "command": ["sleep", "inf"]}
        patch.append({"op": "add", "path": "/spec/containers/0", "value": sidecar})
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    return {"allowed": True, "patchType": "JSONPatch", "patch": encoded}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        body = json.dumps(review | {"response": {"uid": request["uid"], **_answer(request["object"])}})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def company_rules(kube, folder):
    """For every pod that is created meanwhile. It listens on the API server's own loopback."""
    context = server_context(folder)
    with kube.network():
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    webhook = {
        "name": _NAME,
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        ],
        "clientConfig": {
            "url": f"https://127.0.0.1:{server.server_port}/",
            "caBundle": base64.b64encode((folder / "ca.crt").read_bytes()).decode(),
        },
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    kube.apply(kind | {"metadata": {"name": _NAME}, "webhooks": [webhook]})
    try:
        yield
    finally:
        kube.kubectl("delete", "mutatingwebhookconfiguration", _NAME)
        server.shutdown()
        server.server_close()
