"""The operator's entry point in its image."""

import argparse
import sys
from pathlib import Path

from quantfleet_api.failures import Failure
from quantfleet_operator.main import run

parser = argparse.ArgumentParser(prog="python -m quantfleet_operator")
parser.add_argument("--settings", type=Path, help="a YAML or JSON file of settings")
parser.add_argument("--namespace", action="append", default=[], help="watch only this one; repeatable")
arguments = parser.parse_args()
try:
    run(arguments.settings, arguments.namespace)
except Failure as failure:
    sys.exit(f"error: {failure}")
