"""`quantfleet validate` and `quantfleet crd`, and reading the manifest for `build` and `run`."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from quantfleet_api.crd import crd_yaml
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.manifests import Manifests, read_manifests
from quantfleet_api.resource import QuantizedModel


def crd(_: Namespace) -> None:
    print(crd_yaml(), end="")


def validate(args: Namespace) -> None:
    models = problems = 0
    for file in _expand(args.files):
        try:
            found = _read(file, args.local)
        except Failure as failure:
            print(failure, file=sys.stderr)
            problems += 1
            continue
        for model in found.models:
            print(f"{file}: {model.metadata.name} is valid")
        for line in _problem_lines(file, found):
            print(line, file=sys.stderr)
        models, problems = models + len(found.models), problems + len(found.problems)
    if problems:
        raise Failure(Cause.INVALID_SPEC, f"{problems} problem{'s' * (problems > 1)} found")
    if not models:
        raise Failure(Cause.INVALID_SPEC, f"no QuantizedModel in {', '.join(args.files)}")


def read_model(file: str, name: str | None) -> tuple[QuantizedModel, list[dict[str, Any]]]:
    """The chosen model, and the file's objects of other kinds."""
    found = _read(file, local=True)
    if found.problems:
        raise Failure(Cause.INVALID_SPEC, "\n".join(_problem_lines(file, found)))
    chosen = [model for model in found.models if name in (None, model.metadata.name)]
    if len(chosen) == 1:
        return chosen[0], found.others
    names = ", ".join(model.metadata.name for model in found.models)
    advice = f"holds {names}; choose one with --name" if names else "holds no QuantizedModel"
    raise Failure(Cause.INVALID_SPEC, f"{file} {advice}")


def _expand(arguments: Sequence[str]) -> Iterator[str]:
    for argument in arguments:
        if Path(argument).is_dir():
            files = sorted(Path(argument).iterdir())
            yield from (str(file) for file in files if file.suffix in (".yaml", ".yml", ".json"))
        else:
            yield argument


def _read(file: str, local: bool) -> Manifests:
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise Failure(Cause.INVALID_SPEC, f"{file}: cannot read the manifest: {error.strerror}") from error
    return read_manifests(content, local=local)


def _problem_lines(file: str, found: Manifests) -> list[str]:
    return [f"{file}:{problem.line}: {problem.text}" for problem in found.problems]
