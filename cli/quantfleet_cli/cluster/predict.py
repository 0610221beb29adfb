"""`quantfleet predict`."""

import base64
import json
import os
from argparse import Namespace
from typing import Any

import requests

from quantfleet_api.failures import Cause, Failure
from quantfleet_cli.cluster.kubectl import Kubectl
from quantfleet_cli.cluster.printing import print_data, print_table
from quantfleet_cli.cluster.status import status_of


def predict(args: Namespace) -> None:
    kubectl = Kubectl(args)
    model = kubectl.model(args.name)
    state = status_of(model)
    if not state.ready_replicas or not state.url:
        raise Failure(
            Cause.SOURCE_UNAVAILABLE, f"{args.name} has no ready replica; see `quantfleet status {args.name}`"
        )
    if args.text:
        body = json.dumps({"text": args.text[0] if len(args.text) == 1 else args.text}).encode()
    else:
        body = args.image.read_bytes() if args.image else args.json.encode()
    service = state.url.split("://")[1].split(".")[0]
    with kubectl.tunnel("port-forward", "--address=127.0.0.1", f"service/{service}", ":http") as url:
        answer = _post(f"{url}/predict", body, _authorization(kubectl, model))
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
    token = token or base64.b64decode(kubectl.get("secret", secret["name"])["data"]["token"]).decode()
    return {"Authorization": f"Bearer {token.strip()}"}


def _post(url: str, body: bytes, headers: dict[str, str]) -> Any:
    with requests.Session() as session:
        session.trust_env = False  # The tunnel is on loopback, where no proxy can reach it.
        try:
            response = session.post(url, data=body, headers=headers, timeout=120)
            answer = response.json()
        except requests.RequestException as error:
            raise Failure(Cause.SOURCE_UNAVAILABLE, f"the server did not answer: {error}") from error
    if not response.ok:
        cause = Cause.INVALID_DATA if response.status_code < 429 else Cause.SOURCE_UNAVAILABLE
        raise Failure(cause, f"the server answered {response.status_code}: {answer.get('error', answer)}")
    return answer
