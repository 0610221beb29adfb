"""Chooses the self-check's prompts from what the gate already computed.

Where the model's likeliest token is also the text's next one, the gate's pass over the text equals greedy
generation. A run of such tokens is therefore a completion, which exercises the device's decoding kernels.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from quantfleet_runtime.targets.rngd.scoring import Scores
from quantfleet_runtime.targets.rngd.self_check import Choice, Prompt
from quantfleet_runtime.targets.rngd.sequences import Passage

_COUNT, _STEPS = 4, 4
_WIDE = 0.5
"""A lead in probability over the second choice that no sound device's rounding overturns."""
_SHORT = 64
"""A running pod repeats the check, so its prompts should cost little."""


def choose_prompts(passages: Sequence[Passage], scores: Scores, special: Collection[int]) -> list[Prompt]:
    best = scores.choices[:, 0]
    leads = scores.probabilities[:, 0] - scores.probabilities[:, 1]
    leads = np.where((best == scores.original_choice) & ~np.isin(best, list(special)), leads, 0)

    def runs() -> Iterator[tuple[tuple[float, ...], int, int, range]]:
        first_row = 0
        for number, passage in enumerate(passages):
            for index, position in enumerate(passage.scored):
                row, steps = first_row + index, 1
                while (
                    steps < _STEPS
                    and passage.scored[index + steps : index + steps + 1] == [position + steps]
                    and best[row + steps - 1] == passage.tokens[position + steps]
                    and leads[row + steps] >= _WIDE
                ):
                    steps += 1
                lead = leads[row : row + steps].min()
                rank = (-min(lead, _WIDE), steps == 1, position // _SHORT, -steps, -lead)
                yield rank, number, position, range(row, row + steps)
            first_row += len(passage.scored)

    prompts: list[Prompt] = []
    used: set[int] = set()
    for rank, number, position, rows in sorted(runs(), key=lambda run: run[0]):
        # Different answers, so that a device that always says the same cannot pass.
        if used.intersection(rows) or any(best[rows[0]] in prompt.expected for prompt in prompts):
            continue
        if len(prompts) == _COUNT or (len(prompts) > 1 and -rank[0] < _WIDE):
            break
        steps = [
            [
                Choice(token=int(token), probability=round(float(probability), 4))
                for token, probability in zip(scores.choices[row], scores.probabilities[row], strict=True)
            ]
            for row in rows
        ]
        used.update(rows)
        prompts.append(Prompt(tokens=passages[number].tokens[: position + 1], steps=steps))
    return prompts
