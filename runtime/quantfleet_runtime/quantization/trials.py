"""Builds and measures recipes, spends as few rows on each as it can, and keeps the best one's files."""

import logging
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import MODEL
from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.core.engine import Engine, open_engine
from quantfleet_runtime.quantization.graph import FloatGraph
from quantfleet_runtime.quantization.outlook import Outlook
from quantfleet_runtime.quantization.quantizer import quantize
from quantfleet_runtime.quantization.recipe import Recipe
from quantfleet_runtime.quantization.subjects import Subjects
from quantfleet_runtime.quantization.tuning import Tuning
from quantfleet_runtime.tasks.base import Answer

log = logging.getLogger(__name__)

ABOUT_EQUAL = 1.05
"""Timings closer than this are noise."""
SAFE_ENOUGH = 0.9
"""Beyond this chance of passing, accuracy is no longer bought with speed."""

_LOOKS = ((16, 1.5), (48, 0.95), (128, 0.9), (256, 0.9))
"""After how many rows a recipe is dropped if it is how many times as far from float as its rival. One that
is only a little closer could win by nothing but its luck with the other rows."""
_SAME_ARITHMETIC = (48, 0.03)
"""After how many rows, and within what share of its distance, a fused recipe is taken to equal its rival."""
_GLANCE = 4
"""The rows for a recipe that is too slow to win, which only the report reads."""
_HOPELESS = 0.02
_INSURANCE = 1.12
LUCK = 0.25
"""One or two borderline rows in a hundred move a chance this far. Distances are far steadier."""
_DISTANCE_PER_LATENCY = 3
"""Between recipes that are otherwise level, 1% more time must buy this many percent less distance."""


@dataclass
class Trial:
    recipe: Recipe
    folder: Path
    warnings: list[str]
    latency: float = 1.0
    """Relative to the float model's."""
    distances: list[float] = field(default_factory=list)
    agreement: float = 0.0
    score: float | None = None
    chance: float = 0.0
    """Of passing the gate."""
    safe: bool = False
    """Whether it would pass even on far harder rows, so that more accuracy is worth nothing."""
    harm: str | None = None
    """The part of the answers that it ruins, however close the rest may be."""
    dropped: bool = False
    """For being worse than its rival, on too few rows to be believed."""

    @property
    def merit(self) -> float:
        """The speedup, discounted for the risk of a failed build: 5% more risk must buy 10% more speed.
        The float model's is 1."""
        return self.chance**2 / self.latency

    def distance_over(self, other: "Trial") -> float:
        """On the rows that both have answered. Roots keep a few borderline rows from deciding alone."""
        rows = min(len(self.distances), len(other.distances))
        own, others = (np.sqrt(trial.distances[:rows]).sum() + 1e-9 for trial in (self, other))
        return float(own / others) ** 2

    @property
    def was_glanced_at(self) -> bool:
        return len(self.distances) <= _GLANCE

    def is_outdone(self, rival: "Trial", tolerance: float) -> bool:
        """The first rows may hold none of what a rival ruins, so such a rival outdoes nothing. Nor can a
        recipe show its gain on rows that miss most of the rival's damage: there it must be worse."""
        if np.mean(rival.distances[: len(self.distances)]) < np.mean(rival.distances) / 2:
            tolerance = max(tolerance, ABOUT_EQUAL)
        slower = self.latency / rival.latency
        # While the rival may well fail, a slower one that comes a little closer can win by its chance.
        handicap = min(slower if rival.chance >= SAFE_ENOUGH else 1, slower**_DISTANCE_PER_LATENCY)
        return not rival.harm and self.distance_over(rival) * handicap > tolerance

    def is_fusion_of(self, rival: "Trial") -> bool:
        """Fusing keeps the arithmetic. Once the first rows bear that out, the others tell nothing new."""
        rows, share = _SAME_ARITHMETIC
        is_shown = len(self.distances) >= rows and abs(self.distance_over(rival) - 1) < share
        return is_shown and self.recipe.fused

    def telling_rows(self, count: int) -> list[int]:
        """The first rows, or half of them and those that moved most, if the damage lies in a few others."""
        rows = range(len(self.distances))
        missed = self.harm or np.mean(self.distances[:count]) < np.mean(self.distances) / 4
        moved = sorted(rows, key=lambda row: -self.distances[row])[: count // 2] if missed else []
        return list(dict.fromkeys([*moved, *rows]))[:count]

    def beats(self, other: "Trial") -> bool:
        if bool(self.harm) != bool(other.harm) and max(self.chance, other.chance) > _HOPELESS:
            return not self.harm
        low, high = sorted((self.merit, other.merit))
        ratio = self.distance_over(other)
        # The chances may be wrong, so halving an error that could matter is worth a little speed.
        insures = not 0.5 < ratio < 2 and not (other if ratio < 1 else self).safe
        slower = self.latency / other.latency
        level = 1 / ABOUT_EQUAL <= slower <= ABOUT_EQUAL and abs(self.chance - other.chance) < LUCK
        if max(self.chance, other.chance) <= _HOPELESS:
            return ratio < 1
        # A tie must not go to one that then loses to the float model, where the other would not.
        decisive = low < ABOUT_EQUAL <= high
        if decisive or (not level and high > low * (_INSURANCE if insures else ABOUT_EQUAL)):
            return self.merit > other.merit
        return ratio * slower**_DISTANCE_PER_LATENCY < 1


@dataclass
class Trials:
    graph: FloatGraph
    subjects: Subjects
    tuning: Tuning
    outlook: Outlook
    scratch: Path
    deadline: float
    done: list[Trial] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    best: Trial | None = None
    _slowest: float = 0.0

    def has_time(self) -> bool:
        """For one more, if it takes as long as the slowest so far. There is always time for the first."""
        return not self.done or time.monotonic() + self._slowest < self.deadline

    def run(
        self, recipe: Recipe, rival: Trial | None = None, graph: FloatGraph | None = None
    ) -> Trial | None:
        """None if this recipe cannot be built or run. `rival` is the trial that it is meant to improve on."""
        began = time.monotonic()
        folder = self.scratch / f"candidate-{len(self.done) + len(self.failures)}"
        try:
            subject, statistics = self.subjects.of(recipe)
            learned = self.subjects.learned(recipe)
            trial = Trial(
                recipe, folder, quantize(graph or subject, recipe, statistics, folder / MODEL, learned)
            )
            engine, answers = self._time(trial, rival)
            if rival is None and self.best and trial.latency * ABOUT_EQUAL > self.best.latency:
                rival = self.best  # It is no faster, so it must come closer.
            self._measure(trial, rival, engine, answers)
        except Failure as failure:
            log.info("Recipe skipped: %s", failure.message)
            self.failures.append(failure)
            shutil.rmtree(folder, ignore_errors=True)
            return None
        self.done.append(trial)
        self._slowest = max(self._slowest, time.monotonic() - began)
        log.info(
            "Recipe %d (%s): %.2f times as fast, %.1f%% agreement and distance %.4f on %d rows, "
            "%.0f%% likely to pass%s",
            *(len(self.done), recipe.name, 1 / trial.latency, trial.agreement, np.mean(trial.distances)),
            *(len(trial.distances), 100 * trial.chance, f", harms {trial.harm}" if trial.harm else ""),
        )
        loser: Trial | None = trial
        if self.best is None or (not trial.dropped and trial.beats(self.best)):
            self.best, loser = trial, self.best
        if loser:
            shutil.rmtree(loser.folder)
        return trial

    def _time(self, trial: Trial, rival: Trial | None) -> tuple[Engine, list[Answer]]:
        """Returns the engine, with its answers to the first rows."""
        recipe = trial.recipe
        try:
            engine = open_engine(trial.folder / MODEL, recipe.execution(), threads=1)
            answers = self.tuning.answers(engine, 0, _GLANCE)
        except Failure as failure:
            if self.graph.has_half_precision_layers():
                raise Failure(
                    Cause.UNSUPPORTED_MODEL,
                    f'model: its layers are float16, on which the CPU cannot run the recipe "{recipe.name}"; '
                    "give the float32 model",
                ) from failure
            raise Failure(
                Cause.UNSUPPORTED_OPTIONS,
                f'quantization: the CPU cannot run the recipe "{recipe.name}" ({failure.message}); change '
                "the types or the operators",
            ) from failure
        same_kernels = rival and rival.recipe.kernels == recipe.kernels
        trial.latency = rival.latency if rival and same_kernels else self.tuning.relative_latency(engine)
        return engine, answers

    def _measure(self, trial: Trial, rival: Trial | None, engine: Engine, answers: list[Answer]) -> None:
        lag = self.best.merit * trial.latency if self.best else 0.0
        looks = [(_GLANCE, 0.0)] if lag > _INSURANCE else [*_LOOKS, (len(self.tuning), 0.0)]
        if trial.recipe.on_openvino and len(looks) > 1 and cpu_limit() > 1:
            # The timed one answers a row at a time.
            engine = open_engine(trial.folder / MODEL, trial.recipe.execution(), 1, workers=cpu_limit())
        outdone = False
        for rows, tolerance in looks:
            answers += self.tuning.answers(engine, len(answers), rows)
            self._judge(trial, answers)
            if rival and trial.is_fusion_of(rival):
                trial.chance, trial.safe, trial.harm = rival.chance, rival.safe, rival.harm
                return
            outdone = rival is not None and trial.is_outdone(rival, tolerance)
            if lag > ABOUT_EQUAL or outdone or self._is_hopeless(trial, answers):
                break
            if self.done and time.monotonic() > self.deadline:
                break
        if rival and len(answers) < len(self.tuning) and (outdone or trial.is_outdone(rival, 1)):
            # Its rows may have been the easy ones.
            trial.dropped = True
            trial.chance, trial.safe = min(trial.chance, rival.chance), trial.safe and rival.safe
        self._judge_parts(trial, answers)

    def _judge_parts(self, trial: Trial, answers: list[Answer]) -> None:
        trial.harm = self.outlook.harm(self.tuning.answered(answers))
        if len(answers) < len(self.tuning) and self.best:
            # It was dropped early, so it has not shown that it spares what the best one ruins.
            trial.harm = trial.harm or self.best.harm
        if trial.harm:
            trial.chance, trial.safe = trial.chance * _HOPELESS / 2, False

    def _judge(self, trial: Trial, answers: list[Answer]) -> None:
        tuning = self.tuning
        agreements = tuning.agreements(answers)
        trial.distances = tuning.distances(answers)
        trial.agreement = 100 * float(np.mean(agreements))
        trial.score, original = tuning.score(answers), tuning.score(tuning.reference[: len(answers)])
        drop = None if trial.score is None or original is None else (original - trial.score) / 100
        trial.chance = self.outlook.chance(agreements, trial.distances, drop)
        trial.safe = self.outlook.is_safe(agreements, trial.distances)

    def _is_hopeless(self, trial: Trial, answers: list[Answer]) -> bool:
        """Even if its two worst rows so far were bad luck."""
        kept = np.argsort(trial.distances)[:-2]
        if not len(kept):
            return False
        agreements = np.array(self.tuning.agreements(answers))[kept].tolist()
        return self.outlook.chance(agreements, np.array(trial.distances)[kept].tolist(), None) < _HOPELESS
