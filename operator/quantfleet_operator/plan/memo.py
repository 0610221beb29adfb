"""Remembers what follows from frozen models, which cannot be hashed."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

_MOST_SUBJECTS = 256


def remembered(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a pure function: the last answer for the very same first argument, if the others are equal."""
    answers: dict[int, tuple[Any, _R]] = {}

    @wraps(function)
    def recall(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        # An entry keeps its arguments alive, so no other object can come by the first one's id.
        known = answers.pop(id(args[0]), None)
        if known is None or known[0] != (args, kwargs):
            known = (args, kwargs), function(*args, **kwargs)
        answers[id(args[0])] = known
        if len(answers) > _MOST_SUBJECTS:
            del answers[next(iter(answers))]
        return known[1]

    return recall
