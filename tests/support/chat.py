"""Language models on the test cluster."""

import threading
from contextlib import contextmanager

import openai

from hack.host import wait_for


def language_model(name, uri, data="pvc://models/sentences.jsonl", **serving):
    spec = {
        "target": "RNGD",
        "model": {"uri": uri},
        "gate": {"data": {"uri": data}, "maxTokens": 4096},
        "rngd": {"allowNearestEntry": True},
        "serving": serving,
    }
    return {
        "apiVersion": "quantfleet.dev/v1alpha1",
        "kind": "QuantizedModel",
        "metadata": {"name": name},
        "spec": spec,
    }


@contextmanager
def openai_client(kube, name, key="none", url=None):
    """It never retries, so a request that was lost shows."""
    url = f"{url or kube.service_url(name)}/v1"
    # kube-proxy learns of a first endpoint a moment after status.
    wait_for(f"a connection to {name}", lambda: _reachable(kube, url), timeout=15)
    direct = openai.DefaultHttpxClient(trust_env=False)
    with (
        kube.network(),
        openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct) as client,
    ):
        yield client


def _reachable(kube, url):
    try:
        return kube.request("GET", f"{url}/models") is not None
    except OSError:
        return False


@contextmanager
def steady_streams(kube, name, tokens, key="none", url=None):
    """Yields a list that gets each answer's revision, or the error in its place."""
    outcomes, done = [], threading.Event()

    def ask(client):
        while not done.wait(0.2):
            try:
                stream = client.completions.create(
                    model=name,
                    prompt="The fox",
                    max_tokens=tokens,
                    stream=True,
                    extra_body={"ignore_eos": True},
                    extra_headers={"Connection": "close"},
                )
                whole = list(stream)[-1].choices[0].finish_reason == "length"
                outcomes.append(stream.response.headers["quantfleet-revision"] if whole else "cut short")
            except Exception as error:
                outcomes.append(repr(error))

    with openai_client(kube, name, key, url) as client:
        thread = threading.Thread(target=ask, args=(client,))
        thread.start()
        try:
            yield outcomes
        finally:
            done.set()
            thread.join()
