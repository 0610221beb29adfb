"""python -m benchmarks.gate [--quick]: how often the default checks of classes err, by seeded simulation.

Each row has a true class, a rival class and a margin between them. Classes differ in difficulty. A sound
quantization adds noise to every margin, and a bias to each class's. A ruinous one also never names one class.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.criterion import check_gate
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.gate.parts import judge_parts
from quantfleet_runtime.tasks import create_task
from quantfleet_runtime.tasks.base import Encoded
from quantfleet_runtime.tasks.settings import TaskSettings

LOST_ROWS = 20
_MARGIN, _DIFFICULTY = 1.3, 0.6
"""In standard deviations of a row's margin: the float model is right on 87% of the rows."""
_LOST_MARGIN = 0.85
"""The float model finds 80% of the class that is lost."""
_NOISE, _BIAS = 0.25, 0.1
"""These change 4% of the answers, about as much as a model may that passes."""


@dataclass(frozen=True)
class Scenario:
    classes: int
    rows: int
    long_tail: bool = False
    """Whether a class's share falls with its rank, as word counts do."""


SCENARIOS = (
    Scenario(2, 2000),
    Scenario(10, 200),
    Scenario(30, 10_000),
    Scenario(100, 2000, long_tail=True),
    Scenario(1000, 400),
    Scenario(1000, 10_000),
)


def failures(scenario: Scenario, builds: int, *, labelled: bool, lose_a_class: bool) -> float:
    """The percentage of builds that fail. Where a class is lost, only failures that name it count."""
    names = [str(index) for index in range(scenario.classes)]
    task = create_task(TaskSettings(task="ImageClassification", labels=names, outputs=["y"]), Path())
    answers = [task.decode(Encoded({}), {"y": row}) for row in np.eye(scenario.classes, dtype=np.float32)]
    gate, random, failed = Gate(), np.random.default_rng(0), 0
    criterion = check_gate(gate, task, labelled=labelled)
    for _ in range(builds):
        truth, before, after = _draw(scenario, random, lose_a_class)
        pair = ([answers[index] for index in side] for side in (before, after))
        rows = Answered(task, next(pair), next(pair), truth.tolist() if labelled else ())
        results = [part.result for part in judge_parts(gate, criterion, rows).classes]
        failed += "failed" in (results[:1] if lose_a_class else results)
    return 100 * failed / builds


def _draw(scenario: Scenario, random: np.random.Generator, lose_a_class: bool) -> list[NDArray[np.int64]]:
    """Each row's class, and both models' answers. Class 0 has exactly `LOST_ROWS` rows."""
    others = np.arange(1, scenario.classes)
    shares = 1 / others if scenario.long_tail else np.ones(len(others))
    truth = np.append(
        [0] * LOST_ROWS, random.choice(others, scenario.rows - LOST_ROWS, p=shares / shares.sum())
    )
    rival = (np.arange(scenario.classes) + random.integers(1, scenario.classes, scenario.classes))[truth]
    rival %= scenario.classes
    ease = random.normal(_MARGIN, _DIFFICULTY, scenario.classes)
    ease[0] = _LOST_MARGIN
    # A model that confused a common class with a rare one this often would name the rare one all the time.
    crowded = np.bincount(truth, minlength=scenario.classes) > 20 * LOST_ROWS
    margin = random.normal(ease[truth] + 2 * (crowded[truth] & (rival == 0)))
    moved = margin + random.normal(random.normal(0, _BIAS, scenario.classes)[truth], _NOISE)
    before, after = (np.where(each > 0, truth, rival) for each in (margin, moved))
    if lose_a_class:
        after = np.where(after == 0, truth + rival, after)
    return [truth, before, after]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="30 builds for each figure, and not 300")
    builds = 30 if parser.parse_args().quick else 300
    print("| Classes | Rows | A sound model fails: labels, none | A lost class is caught: labels, none |")
    print("|---|---|---|---|")
    for scenario in SCENARIOS:
        cells = [
            ", ".join(
                f"{failures(scenario, builds, labelled=labelled, lose_a_class=lost):.1f}%"
                for labelled in (True, False)
            )
            for lost in (False, True)
        ]
        tail = ", long tail" if scenario.long_tail else ""
        print(f"| {scenario.classes:,}{tail} | {scenario.rows:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
