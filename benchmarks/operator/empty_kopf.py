"""The other peer: kopf with handlers that do nothing, watching what the operator does and tuned as it is."""

from typing import Any

import kopf
import uvloop

from quantfleet_operator.control import handlers, logs
from quantfleet_operator.main import tune_python


async def _ignore(**_: Any) -> None:
    pass


def main() -> None:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_with_kubeconfig)
    handlers.on_every_kind(registry, _ignore)
    logs.configure("text", "info")
    tune_python()
    uvloop.run(handlers.run_kopf(registry, ()))


if __name__ == "__main__":
    main()
