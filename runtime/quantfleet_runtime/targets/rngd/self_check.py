"""Prompts and the tokens that must follow them, recorded at build time. Reading them needs no torch."""

from pathlib import Path

from pydantic import Field

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.schema import Record
from quantfleet_runtime.artifact import SELF_CHECK_FOLDER

PROMPTS = f"{SELF_CHECK_FOLDER}/prompts.json"


class Choice(Record):
    token: int
    text: str
    """What the token adds to the completion's text. Never empty in a step's first choice."""
    probability: float


class Prompt(Record):
    tokens: list[int] = Field(min_length=1)
    """With every special token that the model needs: send them as they are."""
    steps: list[list[Choice]] = Field(min_length=1)
    """For each token of the greedy completion, the likeliest choices, best first."""

    @property
    def expected(self) -> str:
        return "".join(step[0].text for step in self.steps)

    def distance(self, completion: str) -> float:
        """From 0 (as recorded) to 1, for the text of `len(steps)` tokens at temperature 0.

        Where the text first departs, it is how much less likely the device's token was than the recorded
        one, so a near tie costs little. Nothing is known of what should follow a different token.
        """
        # Some tokenizers drop the space that starts a completion, and others keep it.
        rest = completion.lstrip(" ")
        for number, step in enumerate(self.steps):
            texts = [choice.text.lstrip(" ") if number == 0 else choice.text for choice in step]
            if not rest.startswith(texts[0]):
                taken = [c for c, text in zip(step, texts, strict=True) if text and rest.startswith(text)]
                return step[0].probability - taken[0].probability if taken else 1.0
            rest = rest[len(texts[0]) :]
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
