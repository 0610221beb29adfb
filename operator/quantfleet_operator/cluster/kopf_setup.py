"""kopf, cut down to a source of watch events that writes nothing and remembers nothing."""

import itertools
from collections.abc import Iterator
from typing import Any

import kopf
from kopf._core.reactor.inventory import ResourceMemories, ResourceMemory

from quantfleet_operator.cluster.kinds import WATCHED, Kind

WATCH_SECONDS = 20
"""The API server ends each watch after this long, so a healthy one is opened anew that often."""


class NoMemories(ResourceMemories):
    """kopf would keep a record of each object, for kinds of handler that are not used here."""

    async def recall(self, raw_body: kopf.RawBody, **options: Any) -> ResourceMemory:
        options["ephemeral"] = True
        return await super().recall(raw_body, **options)


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf would deep-copy each event's object several times, which is half of the operator's CPU."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class _ForEver:
    """kopf gives up a watch when its backoffs run out."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain((0.5, 1.0), itertools.repeat(2.0))


def selector_of(kind: Kind) -> tuple[str, str, str]:
    group, _, version = kind.api_version.rpartition("/")
    return group, version, kind.plural


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.persistence.progress_storage = kopf.MultiProgressStorage([])
    # Scanning needs rights on namespaces and CRDs, and stalls for a minute without them.
    settings.scanning.disabled = True
    settings.queueing.idle_timeout = 0.1
    settings.networking.request_timeout = 20
    settings.networking.error_backoffs = _ForEver()
    settings.watching.chunk_size = 250
    settings.watching.connect_timeout = 5
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS + 5
    for kind in WATCHED:
        if kind.selector:
            settings.watching.label_selectors[selector_of(kind)] = kind.selector
    return settings
