"""`quantfleet serve`."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantfleet import output_folder
from quantfleet.extras import require_extra
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.server import SelfCheck, Server
from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.core.progress import show_progress
from quantfleet_runtime.serving.settings import Settings

_FOR_RNGD = {"toolCallParser", "reasoningParser", "chatTemplateKwargs", "pipelineParallelSize"}


def serve(args: Namespace) -> None:
    show_progress()
    serve_folder(args.folder, args, *server_options(args.server_options, {}))


def serve_folder(folder: Path, args: Namespace, self_check: SelfCheck, options: Server) -> None:
    name, digest = output_folder.verify(folder)
    language_model = read_info(folder).target == "RNGD"
    if language_model and args.simulate_npus:
        require_extra("build", "quantfleet serve --simulate-npus")
    if not language_model and (named := sorted(options.as_written().keys() & _FOR_RNGD)):
        raise Failure(Cause.INVALID_SPEC, f"{named[0]} applies only to RNGD; remove it")
    if language_model and (options.tls or options.access_log):
        raise Failure(Cause.INVALID_SPEC, "a language model's server has no tls or accessLog; remove them")
    # Each is slow to import, and needs nothing of the other's.
    if language_model:
        from quantfleet_runtime.llm_serving.local import serve as run
    else:
        from quantfleet_runtime.serving.server import serve as run
    revision = digest.removeprefix("sha256:")[:10]
    settings = Settings(args.name or name, revision, args.simulate_npus, self_check, options)
    run(folder, settings, args.host, args.port, args.grpc_port)


def server_options(settings: Sequence[str], serving: Mapping[str, Any]) -> tuple[SelfCheck, Server]:
    """The manifest's `serving` section, with each `--set FIELD=VALUE` on top."""
    self_check, options = dict(serving.get("selfCheck", {})), dict(serving.get("server", {}))
    checks = {field.alias for field in SelfCheck.model_fields.values()}
    for setting in settings:
        name, _, text = setting.partition("=")
        try:
            (self_check if name in checks else options)[name] = json.loads(text)
        except ValueError:
            raise Failure(
                Cause.INVALID_SPEC, f"--set {setting}: write FIELD=VALUE, with a JSON value"
            ) from None
    try:
        return SelfCheck.model_validate(self_check), Server.model_validate(options)
    except ValidationError as error:
        problem = error.errors()[0]
        known = ", ".join(str(f.alias) for s in (Server, SelfCheck) for f in s.model_fields.values())
        message = f"--set {'.'.join(map(str, problem['loc']))}: {problem['msg']}; the fields are {known}"
        raise Failure(Cause.INVALID_SPEC, message) from None
