"""Tells a cluster that is set up wrongly, which ends the operator, from one that is away, which does not."""

import asyncio
import logging
from collections.abc import Sequence
from http import HTTPStatus

from quantfleet_api.failures import Cause, Failure
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.kinds import MODEL

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 2
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_MOST_REFUSALS = 4
"""An API server that has just started refuses everyone until it has read its roles."""


async def wait_for_access(client: Client, namespaces: Sequence[str]) -> None:
    """One namespace is enough to start with. The watches report the others."""
    refusals = 0
    while True:
        for namespace in namespaces or [""]:
            try:
                await client.select(MODEL, namespace, limit=1)
                return
            except ApiError as error:
                status, reason = error.status, f"cannot list QuantizedModels: {error}"
                if status != HTTPStatus.FORBIDDEN:
                    break
        refusals = refusals + 1 if status in _REFUSALS else 0
        if refusals == _MOST_REFUSALS and status == HTTPStatus.NOT_FOUND:
            reason = "the cluster has no QuantizedModel CRD; run `quantfleet crd | kubectl apply -f -`"
            raise Failure(Cause.TOOL_MISSING, reason)
        if refusals == _MOST_REFUSALS:
            raise Failure(Cause.INVALID_SPEC, reason)
        logger.warning("Waiting for the API server: %s", reason)
        await asyncio.sleep(_PAUSE_SECONDS)
