"""The metrics of several processes as one set.

prometheus_client's own mode for this takes neither collectors nor gauges that are functions.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from quantfleet_api.server import EXPECTED_METRIC
from quantfleet_runtime.serving.metrics import CERTIFICATE_METRIC, HEALTHY_METRIC

_NOT_ADDED = (
    *(EXPECTED_METRIC, HEALTHY_METRIC, CERTIFICATE_METRIC),
    *("process_start_time_seconds", "process_max_fds"),
)

_Series = tuple[str, ...]


@dataclass
class Totals:
    """What a front adds to the owner's metrics."""

    counts: "Counter[_Series]" = field(default_factory=Counter)
    """These outlive it, or Prometheus would take the fall for a restart of the whole server."""
    gauges: "Counter[_Series]" = field(default_factory=Counter)


def totals_of(registry: CollectorRegistry) -> Totals:
    totals = Totals()
    for family in registry.collect():
        values = totals.gauges if family.type == "gauge" else totals.counts
        for sample in family.samples:
            if family.name not in _NOT_ADDED and not sample.name.endswith("_created"):
                values[_series(sample)] = sample.value  # type: ignore[assignment]
    return totals


def render_with(registry: CollectorRegistry, others: Iterable[Totals]) -> bytes:
    more: Counter[_Series] = Counter()
    for totals in others:
        more.update(totals.counts)
        more.update(totals.gauges)
    return generate_latest(_Sum(registry, more))


class _Sum(Collector):
    def __init__(self, registry: CollectorRegistry, more: "Counter[_Series]") -> None:
        self._registry, self._more = registry, more

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [s._replace(value=s.value + self._more[_series(s)]) for s in family.samples]
            yield family


def _series(sample: Sample) -> _Series:
    return (sample.name, *sample.labels.values())
