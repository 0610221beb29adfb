"""`quantfleet validate` and `quantfleet crd`."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from quantfleet.manifest import problem_lines, read_file
from quantfleet_api.crd import crd_yaml
from quantfleet_api.failures import Cause, Failure


def crd(_: Namespace) -> None:
    print(crd_yaml(), end="")


def validate(args: Namespace) -> None:
    models = problems = 0
    for file in _expand(args.files):
        try:
            found = read_file(file, args.local)
        except Failure as failure:
            print(failure, file=sys.stderr)
            problems += 1
            continue
        for model in found.models:
            print(f"{file}: {model.metadata.name} is valid")
        for line in problem_lines(file, found):
            print(line, file=sys.stderr)
        models, problems = models + len(found.models), problems + len(found.problems)
    if problems:
        raise Failure(Cause.INVALID_SPEC, f"{problems} problem{'s' * (problems > 1)} found")
    if not models:
        raise Failure(Cause.INVALID_SPEC, f"no QuantizedModel in {', '.join(args.files)}")


def _expand(arguments: Sequence[str]) -> Iterator[str]:
    for argument in arguments:
        if Path(argument).is_dir():
            files = sorted(Path(argument).iterdir())
            yield from (str(file) for file in files if file.suffix in (".yaml", ".yml", ".json"))
        else:
            yield argument
