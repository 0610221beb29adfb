"""The command line. `handler` names the function that runs a command, and `extra` what it needs installed."""

import os
import sys
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol


class _AddCommand(Protocol):
    def __call__(self, name: str, handler: str, summary: str, extra: str | None = None) -> ArgumentParser: ...


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any) -> None:
        from importlib import metadata

        print(f"quantfleet {metadata.version('quantfleet')}")
        parser.exit()


def parse(argv: Sequence[str] | None) -> Namespace:
    root = parser()
    args = root.parse_args(argv)
    if not args.handler.startswith("cluster."):
        # Ignoring one would start the operator in another cluster than the user named.
        for flag in ("namespace", "context", "kubeconfig"):
            if getattr(args, flag):
                root.error(f"--{flag} does not apply before `{args.command}`; see `{args.command} --help`")
    return args


def parser() -> ArgumentParser:
    as_plugin = Path(sys.argv[0]).name.startswith("kubectl-")
    root = ArgumentParser(
        prog="kubectl quantfleet" if as_plugin else "quantfleet",
        description="Quantize models, prove that they are still accurate, and serve them.",
    )
    root.add_argument("--version", action=_Version, nargs=0, help="print the version")
    _kubectl_flags(root, None)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, handler: str, summary: str, extra: str | None = None) -> ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(handler=handler, extra=extra)
        return command

    _local_commands(add)
    _cluster_commands(add)
    return root


def _local_commands(add: _AddCommand) -> None:
    init = add("init", "init:init", "write a manifest for a model and its data", "build")
    init.add_argument("model", nargs="?", help="a URI, a path, or a Hugging Face model's name")
    init.add_argument("--data", metavar="URI", help="the calibration data")
    init.add_argument(
        "--from",
        type=Path,
        dest="config",
        metavar="FILE",
        help="Optimum's run config, an ort_config.json or a furiosa_config.json, to take the options from",
    )
    init.add_argument("--gate-data", metavar="URI", help="labelled data to score on")
    init.add_argument("--target", help="CPU (the default), Warboy or RNGD")
    init.add_argument("--name", help="the resource's name (default: from the model's)")
    init.add_argument("--task", help="what the model does (default: inferred)")
    init.add_argument("-o", "--output", type=Path, metavar="FILE", help="write here, not to standard output")

    validate = add("validate", "validate:validate", "check manifests as the API server would, offline")
    validate.add_argument(
        "files", nargs="+", metavar="FILE", help="a file, a folder, or - for standard input"
    )
    validate.add_argument("--local", action="store_true", help="admit local paths, as build and run do")

    build = add("build", "build:build", "run a manifest's stages with no cluster", "build")
    run = add("run", "build:run", "build, then serve", "build")
    for command in (build, run):
        command.add_argument("file", metavar="FILE", help="a manifest, or - for standard input")
        command.add_argument("--name", help="which QuantizedModel, where the file has several")
        command.add_argument(
            "-o", "--output", type=Path, required=command is build, metavar="DIR", help="gets the artifact"
        )
        command.add_argument(
            "--volume",
            action="append",
            default=[],
            dest="volumes",
            metavar="CLAIM=DIR",
            help="a folder to stand for pvc://CLAIM",
        )
        command.add_argument(
            "--baseline",
            type=Path,
            metavar="DIR",
            help="an earlier build's output, to judge the model against",
        )
        command.add_argument("--no-cache", action="store_true", help="neither read nor fill the build cache")

    serve = add("serve", "serve:serve", "serve an artifact that build wrote", "serve")
    serve.add_argument("folder", type=Path, metavar="DIR")
    serve.add_argument("--name", help="the model's name in routes (default: the manifest's)")
    for command in (serve, run):
        command.add_argument("--host", default="127.0.0.1", help="where to listen (default: 127.0.0.1)")
        command.add_argument("--port", type=_port, default=8080, help="for REST (default: 8080; 0 picks one)")
        command.add_argument("--grpc-port", type=_port, help="for gRPC (default: none)")
        command.add_argument(
            "--set",
            action="append",
            default=[],
            dest="server_options",
            metavar="FIELD=VALUE",
            help="a field of serving.server or serving.selfCheck, such as maxBatchSize=8",
        )
    for command in (build, run, serve):
        command.add_argument(
            "--simulate-npus",
            action="store_true",
            default=os.environ.get("QUANTFLEET_SIMULATE_NPUS", "").lower() in ("1", "true"),
            help="compile nothing, and compute an NPU's simulation on the CPU",
        )

    add("crd", "validate:crd", "print the CustomResourceDefinition")
    operator = add("operator", "run_operator:operator", "run the operator", "operator")
    operator.add_argument("--settings", type=Path, metavar="FILE", help="the settings that the chart writes")
    operator.add_argument(
        "-n", "--namespace", action="append", default=[], dest="namespaces", help="watch only these"
    )


def _cluster_commands(add: _AddCommand) -> None:
    def about_a_model(name: str, handler: str, summary: str) -> ArgumentParser:
        command = add(name, handler, summary)
        command.add_argument("name", metavar="NAME", help="the QuantizedModel")
        _kubectl_flags(command, SUPPRESS)
        return command

    status = about_a_model("status", "cluster.status:status", "show a model's build, gate and rollout")
    status.add_argument(
        "-w", "--watch", action="store_true", help="follow it until it is ready or has failed"
    )

    logs = about_a_model("logs", "cluster.logs:logs", "print the logs of a model's build or servers")
    logs.add_argument("-f", "--follow", action="store_true", help="keep printing")
    logs.add_argument(
        "--stage", help="prepare, calibrate, quantize, sign, import or serve (default: the last)"
    )
    logs.add_argument("--tail", type=int, default=-1, metavar="N", help="only each pod's last N lines")

    report = about_a_model("report", "cluster.artifacts:report", "save the latest build's HTML report")
    report.add_argument("--revision", help="that of this revision, as `history` names it")
    report.add_argument("--file", type=Path, help="where to (default: NAME-report.html)")

    predict = about_a_model("predict", "cluster.predict:predict", "ask a model that is serving")
    predict.add_argument("--preview", action="store_true", help="ask the revision that awaits approval")
    given = predict.add_mutually_exclusive_group(required=True)
    given.add_argument("--text", action="append", help="a text; may be repeated")
    given.add_argument("--image", type=Path, metavar="FILE", help="a JPEG or PNG file")
    given.add_argument("--json", metavar="BODY", help='any request body, such as {"question": ...}')

    about_a_model("retry", "cluster.actions:retry", "try a failed build or a rolled-back revision again")
    about_a_model("rebuild", "cluster.actions:rebuild", "build again from the sources as they are now")

    history = about_a_model("history", "cluster.history:history", "list the revisions, and how each ended")
    undo = about_a_model("undo", "cluster.actions:undo", "go back to an earlier revision, at once")
    undo.add_argument("--to", metavar="REVISION", help="which (default: the one before the latest change)")
    approve = about_a_model("approve", "cluster.actions:approve", "let the waiting revision take traffic")
    approve.add_argument("--revision", help="only if this is the one that waits")

    promote = about_a_model(
        "promote",
        "cluster.artifacts:promote",
        "copy the serving artifact to a registry and print its manifest",
    )
    promote.add_argument("--to", required=True, metavar="REGISTRY", help="HOST, or HOST/REPOSITORY")
    promote.add_argument("--plain-http", action="store_true", help="the registry has no TLS")
    promote.add_argument("--secret", metavar="NAME", help="the pull Secret for the manifest to name")

    fleet = add("fleet", "cluster.fleet:fleet", "list nodes, their NPUs and the revisions on each")
    fleet.add_argument("-l", "--selector", help="only nodes with these labels")
    _kubectl_flags(fleet, SUPPRESS)

    check = add(
        "check", "cluster.check.command:check", "run a small model on each kind of NPU, then remove it"
    )
    check.add_argument(
        "--target", choices=("Warboy", "RNGD"), help="only this (default: what nodes advertise)"
    )
    check.add_argument("--model", metavar="URI", help="for RNGD: another model than Qwen3-4B")
    check.add_argument("--data", metavar="URI", help="for RNGD: other text for the gate")
    check.add_argument(
        "--kernels", metavar="URI", help="for RNGD: a bundle, in place of Furiosa's published one"
    )
    check.add_argument("--tolerate", action="append", metavar="KEY", help="a taint of the NPU nodes")
    check.add_argument("--minutes", type=float, help="give up on a model after this long (default: never)")
    check.add_argument("--keep", action="store_true", help="leave the model in the cluster")
    _kubectl_flags(check, SUPPRESS)
    for command in (status, history, report, predict, promote, fleet):
        command.add_argument("-o", "--output", choices=("json", "yaml"), help="print data, for scripts")


def _kubectl_flags(command: ArgumentParser, default: str | None) -> None:
    """Like kubectl's, they may stand before or after the command."""
    command.add_argument("-n", "--namespace", default=default, help="as in kubectl")
    command.add_argument("--context", default=default, help="as in kubectl")
    command.add_argument("--kubeconfig", default=default, help="as in kubectl")


def _port(text: str) -> int:
    if not text.isdigit() or int(text) > 65535:
        raise ArgumentTypeError(f"{text} is not a port from 0 to 65535")
    return int(text)
