"""The examples that the demo runs, and what it asks them."""

import base64
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import snapshot_download

from hack import environments
from hack.demo import digits
from hack.host import ROOT, Problem, say, wait_for

_REVIEWS = (
    "A gorgeous, witty film that I did not want to end.",
    "The plot is a mess and the acting is worse.",
    "Slow at first, but well worth the wait.",
)


def manifests() -> dict[str, Path]:
    names = ["sentiment"] if environments.warboy_obstacle() else ["sentiment", "digits"]
    return {name: ROOT / f"examples/{name}.yaml" for name in names}


def documents(name: str) -> list[dict[str, Any]]:
    """The QuantizedModel comes first."""
    return list(yaml.safe_load_all(manifests()[name].read_text()))


def download_sentiment_model() -> None:
    """Ahead of the build, to overlap with other work."""
    repository = documents("sentiment")[0]["spec"]["model"]["uri"].removeprefix("hf://")
    say(f"Downloading {repository}")
    try:
        snapshot_download(
            repository, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns=["*/*"]
        )
    except OSError as error:
        raise Problem(f"cannot download {repository}: {error}") from None


def show_predictions(name: str, url: str, post: Callable[[str, str], str]) -> None:
    if name == "sentiment":
        questions = {json.dumps(text): {"text": text} for text in _REVIEWS}
    else:
        questions = {
            f"{path.name}, a handwritten {path.parent.name}": {
                "image": base64.b64encode(path.read_bytes()).decode()
            }
            for path in sorted(digits.trained().glob("questions/*/*.png"))
        }
    print(f"\n{name}: POST {url}/predict")
    for shown, body in questions.items():
        answer = json.loads(
            wait_for("an answer", partial(post, f"{url}/predict", json.dumps(body)), timeout=20)
        )
        print(f"  {answer['label']:<9} {answer['score']:.3f}  {shown}", flush=True)
