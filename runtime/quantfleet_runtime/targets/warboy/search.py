"""Chooses the recipe. Nearly all compile to the same speed, so Auto keeps the most faithful one.

First the method, then each remedy on top of the best so far. A remedy stays only if it brings the answers
closer to the float model's.
"""

import logging
import math
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from quantfleet_api.failures import Failure
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.gate.criterion import check_gate
from quantfleet_runtime.quantization.equalizer import MOST_ROWS
from quantfleet_runtime.quantization.outcome import Candidate, Search
from quantfleet_runtime.quantization.outlook import Outlook
from quantfleet_runtime.quantization.tuning import Tuning
from quantfleet_runtime.targets.warboy.calibration import Calibrated
from quantfleet_runtime.targets.warboy.recipes import Choice, Recipe, Recipes
from quantfleet_runtime.targets.warboy.simulation import simulate

log = logging.getLogger(__name__)

_FEWEST_ROWS = 128
_REFERENCE_SHARE = 0.02
"""Of the search's time, for the float model's answers. A quick model gets more rows, and so rare classes."""

# Most often best first, in case the time runs out. SQNR is left out: it ranks ranges much as MSE does.
_AUTO: tuple[tuple[str, float | None], ...] = (
    ("Percentile", 99.99),
    ("MSE", None),
    ("Percentile", 99.999),
    ("MinMax", None),
    ("Entropy", None),
    ("Percentile", 99.9),
)
_METHODS_AGAIN = 3
"""How many of them are tried again after equalization, which leaves fewer extremes to clip."""
_ADDED_NODES_COST = 1.25
"""They take time on the device, so a recipe with them counts as this many times as far from float."""
_RECALIBRATION_TRIALS = 20
"""Equalizing takes about as long as simulating this many recipes on as many rows."""


def choose(
    spec: BuildSpec, prepared: Prepared, calibrated: Calibrated, scratch: Path
) -> tuple[Choice, Search]:
    deadline = time.monotonic() + spec.quantization.search_seconds
    recipes = Recipes(spec, prepared, calibrated, scratch)
    calibration, options = spec.calibration, spec.quantization
    written = Recipe(
        method=calibration.method,
        percentile=calibration.percentile if calibration.method == "Percentile" else None,
        symmetric=bool(calibration.symmetric),
        equalization=options.equalization or "None",
        bias_correction=bool(options.bias_correction),
        learned_rounding=bool(options.learned_rounding),
        tuned_ranges=bool(options.tuned_ranges),
    )
    if calibration.method != "Auto":
        return recipes.apply(written), Search()

    trials = _Trials(spec, prepared, recipes, deadline)
    for method, percentile in _AUTO:
        trials.run(replace(written, method=method, percentile=percentile))
    if options.equalization is None:
        _try_equalization(trials, recipes, len(prepared.calibration()))
    if options.bias_correction is None:
        trials.run(replace(trials.best.recipe, bias_correction=True))
    if options.learned_rounding is None:
        trials.run(replace(trials.best.recipe, learned_rounding=True))
    if options.tuned_ranges is None:
        trials.run(replace(trials.best.recipe, tuned_ranges=True))
    return trials.best, trials.record()


def _try_equalization(trials: "_Trials", recipes: Recipes, rows: int) -> None:
    start = trials.best.recipe
    methods = dict.fromkeys([(start.method, start.percentile), *_AUTO[:_METHODS_AGAIN]])
    for level in ("Full", "Weights"):
        if not trials.has_time(_RECALIBRATION_TRIALS * min(rows, MOST_ROWS)):
            return
        if recipes.equalizer.adds_something(level):
            for method, percentile in methods:
                trials.run(replace(start, method=method, percentile=percentile, equalization=level))


class _Trials:
    """Scores recipes on the tuning rows, and keeps the weights of the best one only."""

    best: Choice

    def __init__(self, spec: BuildSpec, prepared: Prepared, recipes: Recipes, deadline: float) -> None:
        task, labels = recipes.task, prepared.gate().labels
        criterion = check_gate(spec.gate, task, labelled=None not in labels, example=labels[0])
        seconds = spec.quantization.search_seconds * _REFERENCE_SHARE
        reference = recipes.save(recipes.model, "reference")
        self._tuning = Tuning(reference, task, prepared.tuning(), criterion.metric, seconds, _FEWEST_ROWS)
        self._outlook = Outlook(spec.gate, criterion, len(labels))
        self._recipes, self._deadline = recipes, deadline
        self._tried: dict[Recipe, Candidate] = {}
        self._best_cost = (True, math.inf)
        self._scoring_seconds = 0.0

    def has_time(self, more_rows: int = 0) -> bool:
        """To score one more recipe, and to simulate `more_rows` besides."""
        needed = self._scoring_seconds * (1 + more_rows / len(self._tuning))
        return time.monotonic() + needed < self._deadline

    def run(self, recipe: Recipe) -> None:
        """The first always runs."""
        try:
            if self._tried and not self.has_time():
                raise TimeoutError
            choice = self._recipes.apply(
                recipe, self._deadline - self._scoring_seconds if self._tried else math.inf
            )
            began = time.monotonic()
            candidate = self._score(choice)
        except TimeoutError:
            log.info("quantization.searchSeconds leaves no time for: %s", recipe.name)
            return
        except Failure as failure:
            if not self._tried:
                raise
            log.info("Recipe skipped: %s", failure.message)
            return
        self._scoring_seconds = max(self._scoring_seconds, time.monotonic() - began)
        # By distance: a hundred rows' accuracy is mostly noise, and how far each answer moved is not.
        distance = (candidate.distance or 0) * (_ADDED_NODES_COST if choice.added_nodes else 1)
        cost = (candidate.harms is not None, distance)
        if not self._tried or cost < self._best_cost:
            self.best, self._best_cost = choice, cost
        self._tried[recipe] = candidate

    def record(self) -> Search:
        chosen = self.best.recipe
        return Search(
            candidates=[c.model_copy(update={"chosen": r == chosen}) for r, c in self._tried.items()]
        )

    def _score(self, choice: Choice) -> Candidate:
        tuning, name = self._tuning, choice.recipe.name
        file = self._recipes.save(simulate(choice.model, choice.ranges), "candidate")
        answers = tuning.answers(OnnxEngine(file, threads=1), 0, len(tuning))
        agreement, distance = 100 * fmean(tuning.agreements(answers)), fmean(tuning.distances(answers))
        log.info("%s: agreement %.2f, distance %.4f", name, agreement, distance)
        return Candidate(
            name=name,
            agreement=agreement,
            score=tuning.score(answers),
            distance=distance,
            samples=len(answers),
            harms=self._outlook.harm(tuning.answered(answers)),
        )
