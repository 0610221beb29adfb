"""`quantfleet predict`."""

import base64
import json
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import requests

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import TOKEN_KEY
from quantfleet_cli.cluster.kubectl import Kubectl, is_ready
from quantfleet_cli.cluster.printing import print_data, print_table
from quantfleet_cli.cluster.status import status_of

_MOST_TOKENS = 256


@dataclass(frozen=True)
class Served:
    """A model's pod, through a tunnel."""

    name: str
    url: str
    headers: dict[str, str]

    def ask(self, path: str, body: bytes | None = None) -> Any:
        headers = self.headers | ({"Content-Type": "application/json"} if path.startswith("/v1/") else {})
        with requests.Session() as session, warnings.catch_warnings():
            # The certificate names no tunnel, and the API server has already vouched for the pod.
            session.verify = False
            warnings.filterwarnings("ignore", "Unverified HTTPS request")
            session.trust_env = False  # The tunnel is on loopback, where no proxy can reach it.
            try:
                response = session.request(
                    "GET" if body is None else "POST",
                    self.url + path,
                    data=body,
                    headers=headers,
                    timeout=600,
                )
                answer = response.json()
            except requests.RequestException as error:
                raise Failure(Cause.SOURCE_UNAVAILABLE, f"the server did not answer: {error}") from error
        if not response.ok:
            cause = Cause.INVALID_DATA if response.status_code < 429 else Cause.SOURCE_UNAVAILABLE
            said = answer.get("error", answer)
            said = said.get("message", said) if isinstance(said, dict) else said
            raise Failure(cause, f"the server answered {response.status_code}: {said}")
        return answer


@contextmanager
def served(kubectl: Kubectl, model: dict[str, Any], *, preview: bool = False) -> Iterator[Served]:
    name, state = model["metadata"]["name"], status_of(model)
    address = state.preview_url if preview else state.url
    if preview and not address:
        raise Failure(
            Cause.SOURCE_UNAVAILABLE, f"no revision of {name} awaits approval, so it has no preview"
        )
    if not (address and (preview or state.ready_replicas)):
        raise Failure(
            Cause.SOURCE_UNAVAILABLE, f"{name} has no ready replica; see `quantfleet status {name}`"
        )
    service = address.split("://")[1].split(".")[0]
    target, port = _endpoint(kubectl, service)
    with kubectl.tunnel("port-forward", "--address=127.0.0.1", target, f":{port}") as url:
        yield Served(name, url.replace("http", port, 1), _authorization(kubectl, model))


def _endpoint(kubectl: Kubectl, service: str) -> tuple[str, str]:
    """What to forward to, and the name of its port, which is also the scheme."""
    spec = kubectl.get("service", service)["spec"]
    if all(port["name"] != "https" for port in spec["ports"]):
        return f"service/{service}", "http"
    # While TLS is turned on or off, kubectl might choose a pod that lacks the port.
    selector = ",".join(f"{key}={value}" for key, value in spec["selector"].items())
    for pod in kubectl.get("pods", f"--selector={selector}")["items"]:
        if is_ready(pod) and not pod["metadata"].get("deletionTimestamp"):
            names = {port["name"] for c in pod["spec"]["containers"] for port in c.get("ports", ())}
            return f"pod/{pod['metadata']['name']}", "http" if "http" in names else "https"
    raise Failure(
        Cause.SOURCE_UNAVAILABLE, f"the Service {service} has no ready pod; see `quantfleet status`"
    )


def predict(args: Namespace) -> None:
    kubectl = Kubectl(args)
    model = kubectl.model(args.name)
    with served(kubectl, model, preview=args.preview) as server:
        (_generate if model["spec"]["target"] == "RNGD" else _predict)(server, args)


def _generate(server: Served, args: Namespace) -> None:
    if args.image:
        raise Failure(Cause.INVALID_DATA, f"{server.name} is a language model; pass --text or --json")
    if args.text:
        most = min(_MOST_TOKENS, server.ask("/v1/models")["data"][0]["max_model_len"] // 2)
        bodies = [
            {"messages": [{"role": "user", "content": text}], "max_tokens": most, "temperature": 0}
            for text in args.text
        ]
    else:
        try:
            bodies = [{**json.loads(args.json), "stream": False}]
        except (ValueError, TypeError):
            raise Failure(Cause.INVALID_DATA, '--json must be an object, such as {"prompt": "..."}') from None
    for body in bodies:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        answer = server.ask(path, json.dumps({"model": server.name, **body}).encode())
        if args.output or args.json:
            print_data(answer, args.output)
        else:
            (choice,) = answer["choices"]
            print(choice["message"].get("content") or "")
            # A model that reasons first may use every token before its answer begins.
            if choice["finish_reason"] == "length":
                print(
                    f"Cut off after {body['max_tokens']} tokens; for more, use --json with max_tokens",
                    file=sys.stderr,
                )


def _predict(server: Served, args: Namespace) -> None:
    if args.text:
        body = json.dumps({"text": args.text[0] if len(args.text) == 1 else args.text}).encode()
    else:
        body = args.image.read_bytes() if args.image else args.json.encode()
    answer = server.ask("/predict", body)
    rows = answer if isinstance(answer, list) else [answer]
    if args.output or any(isinstance(value, list | dict) for row in rows for value in row.values()):
        print_data(answer, args.output)
    else:
        cells = [[f"{v:.4f}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
        print_table([[name.upper() for name in rows[0]], *cells])


def _authorization(kubectl: Kubectl, model: dict[str, Any]) -> dict[str, str]:
    secret = model["spec"].get("serving", {}).get("server", {}).get("tokenSecretRef")
    if not secret:
        return {}
    token = os.environ.get("QUANTFLEET_TOKEN")
    if not token:
        # Any other key is some caller's, in whose name the request would be logged.
        stored = kubectl.get("secret", secret["name"]).get("data", {}).get(TOKEN_KEY)
        if not stored:
            raise Failure(
                Cause.INVALID_SPEC,
                f"the Secret {secret['name']} has no key named {TOKEN_KEY}; put yours in QUANTFLEET_TOKEN",
            )
        token = base64.b64decode(stored).decode()
    return {"Authorization": f"Bearer {token.strip()}"}
