"""Finds the cluster, and keeps the token for it fresh."""

import asyncio
import logging
import os
import time

import yaml
from kubernetes.aio import client, config
from kubernetes.aio.config.kube_config import KubeConfigLoader

from quantfleet_api.failures import Cause, Failure

logger = logging.getLogger(__name__)

_RENEW_SECONDS = 60


async def load_configuration() -> client.Configuration:
    configuration = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(client_configuration=configuration)
        else:
            path = os.environ.get("KUBECONFIG")
            loader = await config.load_kube_config(path, client_configuration=configuration)
            configuration.refresh_api_key_hook = _Renewal(loader).start_if_due
    # The library raises TypeError for an empty file.
    except (config.ConfigException, OSError, TypeError, yaml.YAMLError) as error:
        raise Failure(Cause.INVALID_SPEC, f"no cluster to run in ({error}); set KUBECONFIG") from None
    return configuration


class _Renewal:
    """The library renews a pod's token, but not a kubeconfig's, which may last only minutes.

    No request waits for it, because the Lease counts on a write being brief.
    """

    def __init__(self, loader: KubeConfigLoader) -> None:
        self._loader = loader
        self._started = time.monotonic()
        self._task: asyncio.Task[None] | None = None

    def start_if_due(self, configuration: client.Configuration) -> None:
        if time.monotonic() - self._started >= _RENEW_SECONDS and (not self._task or self._task.done()):
            self._started, self._task = time.monotonic(), asyncio.create_task(self._renew(configuration))

    async def _renew(self, configuration: client.Configuration) -> None:
        try:
            await self._loader.load_and_set(configuration)
        except Exception as error:
            logger.warning("Could not renew the kubeconfig's token: %s", error)
