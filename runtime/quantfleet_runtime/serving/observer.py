"""What a server's inputs and answers are like, as metrics, beside what the build's were like.

One sample of a request is observed, because the samples of one caller resemble each other and a
comparison needs independent ones. A limit on the rate keeps the cost away from a busy server.
"""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from quantfleet_api.server import CLASS_SIGNAL, EXPECTED_METRIC, OBSERVED_METRIC
from quantfleet_runtime.core.tensors import Tensors, rows_of
from quantfleet_runtime.serving.model import Model
from quantfleet_runtime.tasks import distribution
from quantfleet_runtime.tasks.bare_tensors import TensorsTask
from quantfleet_runtime.tasks.base import Answer, Encoded
from quantfleet_runtime.tasks.classification import Classifier
from quantfleet_runtime.tasks.distribution import CONFIDENCE_EDGES, Histogram, bin_names, bin_of
from quantfleet_runtime.tasks.signals import CONFIDENCE, Signals

_log = logging.getLogger(__name__)

_PER_SECOND = 25
_BURST_SECONDS = 10


@dataclass
class _Tally:
    observed: dict[str, float]
    """By bin."""
    expected: Mapping[str, float]
    edges: tuple[float, ...] = ()

    @classmethod
    def like(cls, histogram: Histogram) -> "_Tally":
        names = bin_names(histogram.edges)
        return cls(
            dict.fromkeys(names, 0), dict(zip(names, histogram.rows, strict=False)), (*histogram.edges,)
        )

    def add(self, value: float) -> None:
        self.observed[list(self.observed)[bin_of(self.edges, value)]] += 1


class Observer(Collector):
    def __init__(self, model: Model, name: str, revision: str) -> None:
        self._task = task = model.task
        self._has_batch_axis = model.has_batch_axis
        # The others need the text that a caller's own tensors were made from.
        self._decodes_tensors = isinstance(task, Classifier) or (
            isinstance(task, TensorsTask) and task.classes
        )
        self._signals = Signals(task)
        self._labels = {"model": name, "revision": revision}
        self._lock = threading.Lock()
        self._due = time.monotonic() - _BURST_SECONDS
        self._failed = False

        built = distribution.read(model.artifact)
        answers = dict(built.answers)
        if isinstance(task, Classifier) and task.classes:
            answers.setdefault(CONFIDENCE, Histogram(edges=list(CONFIDENCE_EDGES), rows=[]))
        self._inputs = {signal: _Tally.like(histogram) for signal, histogram in built.inputs.items()}
        self._answers = {signal: _Tally.like(histogram) for signal, histogram in answers.items()}
        if self._signals.class_bins:
            self._answers[CLASS_SIGNAL] = _Tally(dict.fromkeys(self._signals.class_bins, 0), built.classes)

    def pick(self, samples: int) -> int | None:
        """On the event loop: which of a request's samples to observe, if any."""
        now = time.monotonic()
        if now < self._due:
            return None
        self._due = max(self._due, now - _BURST_SECONDS) + 1 / _PER_SECOND
        return random.randrange(samples)

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        """In place of the task's own, for a sample that was picked."""
        answer = self._task.decode(encoded, outputs)
        self._observe(encoded.tensors, lambda: answer)
        return answer

    def see_tensors(self, inputs: Tensors, outputs: Tensors) -> None:
        """On the event loop, for each request of a caller's own tensors. The reply goes first."""
        if self.pick(1) is not None:
            asyncio.get_running_loop().call_soon(self._observe_tensors, inputs, outputs)

    def _observe_tensors(self, inputs: Tensors, outputs: Tensors) -> None:
        if self._has_batch_axis:
            row = random.randrange(rows_of(inputs))
            inputs, outputs = ({n: t[row : row + 1] for n, t in side.items()} for side in (inputs, outputs))
        self._observe(
            inputs, lambda: self._task.decode(Encoded(inputs), outputs) if self._decodes_tensors else None
        )

    def _observe(self, inputs: Tensors, answer_of: Callable[[], Answer | None]) -> None:
        signals = self._signals
        try:
            answer = answer_of()
            measured = [(self._inputs, signals.of_input(inputs) if self._inputs else {})]
            measured += [(self._answers, signals.of_answer(answer))] if answer else []
            classes = signals.classes(answer) if answer else {}
        except Exception as error:  # Whatever it is, the caller's answer is good.
            if not self._failed:
                _log.warning(
                    "A request could not be observed (%s); this is logged once", type(error).__name__
                )
            self._failed = True
            return
        with self._lock:
            for tallies, values in measured:
                for signal in values.keys() & tallies.keys():
                    tallies[signal].add(values[signal])
            for name, share in classes.items():
                self._answers[CLASS_SIGNAL].observed[name] += share

    def collect(self) -> Iterator[Metric]:
        names = [*self._labels, "of", "signal", "bin"]
        observed = CounterMetricFamily(OBSERVED_METRIC, "A sample of the requests.", labels=names)
        expected = GaugeMetricFamily(EXPECTED_METRIC, "The rows of the build.", labels=names)
        with self._lock:
            for side, tallies in (("answers", self._answers), ("inputs", self._inputs)):
                for signal, tally in tallies.items():
                    for family, counts in ((observed, tally.observed), (expected, tally.expected)):
                        for name, count in counts.items():
                            family.add_metric([*self._labels.values(), side, signal, name], count)
        yield observed
        yield expected
