"""`quantfleet logs`."""

import subprocess
from argparse import Namespace
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_cli.cluster.kubectl import Kubectl
from quantfleet_operator.kube.naming import MODEL_LABEL, STAGE_LABEL, model_label

_SERVE = "serve"


def logs(args: Namespace) -> int:
    kubectl = Kubectl(args)
    kubectl.model(args.name)
    selector = f"{MODEL_LABEL}={model_label(args.name)}"
    pods = kubectl.get("pods", "--selector", selector)["items"]
    pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
    chosen = [pod for pod in pods if args.stage in (None, _stage(pod))]
    if not chosen:
        stages = ", ".join(sorted({_stage(pod) for pod in pods})) or "none"
        raise Failure(
            Cause.SOURCE_NOT_FOUND,
            f"{args.name} has no {args.stage or 'build or serving'} pod (it has: {stages}); finished Jobs "
            "are cleaned up, but `quantfleet status` and `quantfleet report` keep their outcome",
        )
    source = [chosen[-1]["metadata"]["name"]]
    if _stage(chosen[-1]) == _SERVE:
        streams = sum(len(pod["spec"]["containers"]) + 2 for pod in pods)
        source = [f"--selector={selector},!{STAGE_LABEL}", "--prefix", f"--max-log-requests={streams + 5}"]
        if len(chosen[-1]["spec"]["containers"]) > 1:
            source += ["--all-containers", "--ignore-errors"]
    options = [f"--tail={args.tail}", *(["--follow"] if args.follow else [])]
    return subprocess.run([*kubectl.command, "logs", *source, *options]).returncode


def _stage(pod: dict[str, Any]) -> str:
    return str(pod["metadata"]["labels"].get(STAGE_LABEL, _SERVE))
