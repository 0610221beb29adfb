"""`quantfleet operator`."""

from argparse import Namespace

from quantfleet_operator.main import run


def operator(args: Namespace) -> None:
    run(args.settings, args.namespaces or ([args.namespace] if args.namespace else []))
