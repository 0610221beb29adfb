"""Prompts and the tokens that must follow them, recorded at build time. Reading them needs no torch."""

from collections.abc import Sequence
from itertools import chain, repeat
from pathlib import Path

from pydantic import Field

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import SELF_CHECK_FOLDER

PROMPTS = f"{SELF_CHECK_FOLDER}/prompts.json"


class Choice(Record):
    token: int
    probability: float


class Prompt(Record):
    tokens: list[int] = Field(min_length=1)
    """With every special token that the model needs: send them as they are."""
    steps: list[list[Choice]] = Field(min_length=1)
    """For each token of the greedy completion, the likeliest choices, best first."""

    @property
    def expected(self) -> list[int]:
        return [step[0].token for step in self.steps]

    def distance(self, completion: Sequence[int]) -> float:
        """From 0 (as recorded) to 1, for the `len(steps)` tokens that a device gave at temperature 0.

        Where they first depart, it is how much less likely the device's token was than the recorded one,
        so a near tie costs little. Nothing is known of what should follow a different token.
        """
        for step, token in zip(self.steps, chain(completion, repeat(None)), strict=False):
            if token != step[0].token:
                return next((step[0].probability - c.probability for c in step if c.token == token), 1.0)
        return 0.0


class SelfCheck(Record):
    prompts: list[Prompt] = Field(min_length=1)


def read_prompts(artifact: Path) -> list[Prompt]:
    try:
        return SelfCheck.model_validate_json((artifact / PROMPTS).read_bytes()).prompts
    except (OSError, ValueError) as error:
        raise Failure(
            Cause.SELF_CHECK_FAILED, f"the artifact has no readable {PROMPTS}; build it again"
        ) from error


def write_prompts(artifact: Path, prompts: list[Prompt]) -> None:
    (artifact / SELF_CHECK_FOLDER).mkdir(parents=True, exist_ok=True)
    (artifact / PROMPTS).write_text(SelfCheck(prompts=prompts).as_json() + "\n", encoding="utf-8")
