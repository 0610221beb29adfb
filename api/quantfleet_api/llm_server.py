"""The contract between the operator and a language model's pod, besides what `server` says.

The engine is furiosa-llm or our simulation of it, and listens on loopback alone. A sidecar takes
the pod's traffic, and passes it on only while the engine has passed its self-check.
"""

import json

from quantfleet_api.devices import rngds_for
from quantfleet_api.jobs import ArtifactSummary
from quantfleet_api.spec.server import Server

PULL_COMMAND = ("python", "-m", "quantfleet_runtime.llm_serving", "pull")
SIDECAR_COMMAND = ("python", "-m", "quantfleet_runtime.llm_serving", "sidecar")
ENGINE_COMMAND = ("furiosa-llm", "serve")
SIMULATOR_COMMAND = ("python", "-m", "quantfleet_runtime.llm_serving.simulator")

ARTIFACT_FOLDER = "/var/lib/quantfleet/artifact"
CHECKPOINT_FOLDER = "checkpoint"
KERNELS = "kernels.fxb"
"""The two parts of an artifact that the engine's command line names."""

ENGINE_HOST = "127.0.0.1"
ENGINE_PORT = 8000
ENGINE_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"}
CHECKED_PATH = "/health/engine"
"""On the sidecar, for the engine's probes: 200 while the engine passes its self-check."""

ENGINE_METRICS_PREFIX = "furiosa_llm_"
TOKEN_LATENCY_METRIC = "furiosa_llm_inter_token_latency_seconds"
GENERATED_TOKENS_METRIC = "furiosa_llm_generation_tokens_total"
ENGINE_STARTS_METRIC = "quantfleet_engine_starts_total"
"""Only a sidecar has it, so it also tells a language model's page from any other."""

_REQUEST_MILLISECONDS = 600_000
"""As long as the `openai` client waits."""


def with_defaults(options: Server) -> Server:
    """An answer takes minutes, where another model's takes milliseconds."""
    if options.has("request_timeout_milliseconds"):
        return options
    return options.model_copy(update={"request_timeout_milliseconds": _REQUEST_MILLISECONDS})


def drain_seconds(options: Server) -> int:
    """A stopping server finishes every request that it took."""
    return -(-with_defaults(options).request_timeout_milliseconds // 1000)


def engine_arguments(
    artifact: str,
    name: str,
    summary: ArtifactSummary,
    options: Server,
    port: int = ENGINE_PORT,
    copies: int | None = None,
) -> list[str]:
    """For either engine. Each value is joined to its flag, so that none can be read as another flag."""
    arguments = [
        f"{artifact}/{CHECKPOINT_FOLDER}",
        f"--fxb={artifact}/{KERNELS}",
        f"--served-model-name={name}",
        f"--host={ENGINE_HOST}",
        f"--port={port}",
        "--disable-uvicorn-access-log",
        # Unless it is given a list, furiosa-llm fetches any URL that a chat names as an image.
        "--allowed-media-domains=none.invalid",
    ]
    shape = summary.language_model
    if shape and shape.max_model_length:  # The kernels may take more than the spec allows.
        arguments.append(f"--max-model-len={shape.max_model_length}")
    if options.has("max_batch_size"):
        arguments.append(f"--max-concurrency={options.max_batch_size}")
    if options.tool_call_parser:
        arguments += ["--enable-auto-tool-choice", f"--tool-call-parser={options.tool_call_parser}"]
    if options.reasoning_parser:
        arguments.append(f"--reasoning-parser={options.reasoning_parser}")
    if options.chat_template_kwargs:
        # The kubelet would expand $(NAME), so the dollar is written as JSON's escape.
        text = json.dumps(options.chat_template_kwargs, sort_keys=True).replace("$", r"\u0024")
        arguments.append(f"--default-chat-template-kwargs={text}")
    if options.has("pipeline_parallel_size"):
        # A published bundle may have stages of its own, whose devices `shape` counts.
        own = shape.devices // rngds_for(shape.tensor_parallel_size) if shape else 1
        arguments.append(f"--pipeline-parallel-size={own * options.pipeline_parallel_size}")
        if copies:  # Otherwise the engine fills whatever devices it has with copies.
            arguments.append(f"--data-parallel-size={copies}")
    return arguments
