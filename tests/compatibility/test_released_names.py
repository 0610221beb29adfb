"""What Python code could import or run in a release must work from the same path in every later one.

released_names.txt lists `quantfleet_api`, each package's `__all__` and the entry points, with their
parameters. Add lines at a release, and never change one.
"""

import inspect
import pkgutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from pydantic import BaseModel

RELEASED = Path(__file__).with_name("released_names.txt").read_text().splitlines()


def parameters_of(found):
    if inspect.isclass(found) and issubclass(found, BaseModel):  # Its signature has only the aliases.
        keyword, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
        return [
            inspect.Parameter(name, keyword, default=empty if field.is_required() else ...)
            for name, field in found.model_fields.items()
        ]
    return list(inspect.signature(found).parameters.values())


def broken_calls(old, new):
    """Why a call that suited the parameters `old` may not suit `new`."""
    by_name = {parameter.name: parameter for parameter in new}
    for position, was in enumerate(old):
        now = by_name.pop(was.name, None)
        if now is None or now.kind != was.kind:
            yield f"{was.name} is gone"
        elif was.kind < was.KEYWORD_ONLY and new.index(now) != position:
            yield f"{was.name} has moved"
        elif was.default is not was.empty and now.default is now.empty:
            yield f"{was.name} is now required"
    yield from (f"{name} is new and required" for name, now in by_name.items() if now.default is now.empty)


def problems_of(line):
    name, bracket, parameters = line.partition("(")
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return [f"{name} is gone"]
    if not bracket:
        return []
    old = parameters_of(eval(f"lambda {parameters.removesuffix(')')}: None"))
    return [f"{name}: {problem}" for problem in broken_calls(old, parameters_of(found))]


def test_every_released_name_takes_the_calls_that_it_took():
    assert RELEASED
    assert [problem for line in RELEASED for problem in problems_of(line)] == []


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("quantfleet_api.failures:Fault", "Fault is gone"),
        ("quantfleet_api.failures:Failure(cause, text)", "text is gone"),
        ("quantfleet_api.failures:Failure(message, cause)", "message has moved"),
        ("quantfleet_api.failures:Failure(cause, message=...)", "message is now required"),
        ("quantfleet_api.failures:Failure(cause)", "message is new and required"),
    ],
)
def test_a_break_is_noticed(line, problem):
    assert problems_of(line)[0].endswith(problem)


@pytest.mark.parametrize(
    "module",
    [
        "quantfleet_cli.__main__",
        "quantfleet_cli.main",
        "quantfleet_operator.__main__",
        "quantfleet_operator.store.__main__",
        "quantfleet_runtime.job",
        "quantfleet_runtime.llm_serving.__main__",
        "quantfleet_runtime.llm_serving.simulator.__main__",
        "quantfleet_runtime.serving.__main__",
    ],
)
def test_python_m_finds_every_released_program(module):
    assert find_spec(module)
