"""The entry point: runs one command, and turns its failure into a message and an exit code."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from quantfleet.extras import require_extra
from quantfleet_api.failures import Cause, Failure
from quantfleet_cli.arguments import parse

FAILED = 1
BAD_INPUT = 2
BROKEN_PIPE = 141

_GIVE_A_VERDICT = ("build", "run", "validate", "status", "check")
"""Cut short, these must not exit as if they had passed."""

_BAD_INPUT_CAUSES = {
    Cause.ARTIFACT_NOT_FOUND,
    Cause.ARTIFACT_REFUSED,
    Cause.DIGEST_MISMATCH,
    Cause.INVALID_DATA,
    Cause.INVALID_MODEL,
    Cause.INVALID_SPEC,
    Cause.LABELS_MISMATCHED,
    Cause.LIMIT_EXCEEDED,
    Cause.SOURCE_DENIED,
    Cause.SOURCE_NOT_FOUND,
    Cause.STORE_DENIED,
    Cause.TOO_FEW_SAMPLES,
    Cause.TOOL_MISSING,
    Cause.UNKNOWN_FORMAT,
    Cause.UNSUPPORTED_MODEL,
    Cause.UNSUPPORTED_OPTIONS,
}


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    module, _, function = args.handler.partition(":")
    try:
        require_extra(args.extra, f"quantfleet {args.command}")
        code: int | None = getattr(import_module(f"quantfleet_cli.{module}"), function)(args)
        sys.stdout.flush()
        return code or 0
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        return BAD_INPUT if failure.cause in _BAD_INPUT_CAUSES else FAILED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE if args.command in _GIVE_A_VERDICT else 0
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT if error.filename else FAILED
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
