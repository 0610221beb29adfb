"""Says how to install what a command or a function lacks."""

import json
import shlex
import sys
from contextlib import suppress
from importlib.util import find_spec

from quantfleet_api.failures import Cause, Failure

_SERVE = ("numpy", "onnxruntime", "PIL", "simplejpeg", "msgspec", "tokenizers", "uvicorn", "aiohttp")
_MODULES = {
    "serve": _SERVE,
    "build": (*_SERVE, "onnx", "onnxscript", "pyarrow", "torch", "transformers"),
    "operator": ("kubernetes", "msgspec", "uvloop", "kopf"),
}


def require_extra(extra: str | None, caller: str) -> None:
    if extra in ("build", "operator") and sys.version_info < (3, 11):  # For ONNX Runtime, and for kopf.
        raise Failure(Cause.TOOL_MISSING, f"`{caller}` needs Python 3.11 or later; install QuantFleet there")
    if extra and (missing := [name for name in _MODULES[extra] if find_spec(name) is None]):
        raise Failure(
            Cause.TOOL_MISSING,
            f"`{caller}` needs the {extra} extra ({missing[0]} is missing); install it with:\n"
            f"  {shlex.quote(sys.executable)} -m pip install {requirement(extra)}",
        )


def requirement(extra: str) -> str:
    """Names the place that this copy came from: a package index may hold a stranger's `quantfleet`."""
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError, KeyError, ValueError):
        origin = json.loads(metadata.distribution("quantfleet").read_text("direct_url.json") or "")
        url = origin["url"]
        if vcs := origin.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        return shlex.quote(f"quantfleet[{extra}] @ {url}")
    return f"'.[{extra}]'  # in a clone of QuantFleet"
