"""Requests to a model's Service, from the host."""

import base64
import threading
import time
from dataclasses import dataclass, field

import requests


def inference_request(value: str | bytes) -> dict:
    """Text, or the bytes of an image file."""
    name, data = ("text", value) if isinstance(value, str) else ("image", base64.b64encode(value).decode())
    return {"inputs": [{"name": name, "datatype": "BYTES", "shape": [1], "data": [data]}]}


def label_of(response: requests.Response) -> str:
    assert response.ok, f"{response.status_code}: {response.text}"
    return next(output for output in response.json()["outputs"] if output["name"] == "label")["data"][0]


@dataclass
class Traffic:
    """Steady requests, each on a new connection and never retried, as many separate clients would send."""

    url: str
    body: dict
    interval: float = 0.1
    responses: list[requests.Response] = field(default_factory=list)
    """Those with status 200."""
    failures: list[str] = field(default_factory=list)
    _stop: threading.Event = field(default_factory=threading.Event)

    @property
    def labels(self) -> list[str]:
        return [label_of(response) for response in self.responses]

    def __enter__(self) -> "Traffic":
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_) -> None:
        self._stop.set()
        self._thread.join()

    def _send(self) -> None:
        while not self._stop.wait(self.interval):
            try:
                with requests.Session() as session:
                    session.trust_env = False
                    response = session.post(self.url, json=self.body, timeout=15)
                response.raise_for_status()
                self.responses.append(response)
            except requests.RequestException as error:
                self.failures.append(f"{time.strftime('%X')} {error}")
