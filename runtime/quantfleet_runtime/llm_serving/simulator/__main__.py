"""The simulator's command line, which is the part of furiosa-llm's that the operator uses."""

import json
import logging
import signal
import sys
from argparse import ArgumentParser
from pathlib import Path

import uvicorn

from quantfleet_runtime.core.cpus import cpu_limit


def main() -> None:
    # A container's first process ignores SIGTERM unless it handles it. uvicorn takes over once it listens.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logging.basicConfig(format="%(message)s")
    parser = ArgumentParser(prog="simulator")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--served-model-name", required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max-model-len", type=int, required=True)
    parser.add_argument("--max-concurrency", type=int, default=8)
    parser.add_argument("--default-chat-template-kwargs", type=json.loads)
    for flag in ("--pipeline-parallel-size", "--data-parallel-size"):  # They change no answer.
        parser.add_argument(flag, type=int)
    for flag in ("--fxb", "--allowed-media-domains", "--tool-call-parser", "--reasoning-parser"):
        parser.add_argument(flag)
    for flag in ("--disable-uvicorn-access-log", "--enable-auto-tool-choice"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    if args.tool_call_parser or args.reasoning_parser:
        logging.warning("The simulation refuses requests with tools, and leaves reasoning in the answer")

    import torch

    from quantfleet_runtime.llm_serving.simulator.api import Api
    from quantfleet_runtime.llm_serving.simulator.generation import Generator

    torch.set_num_threads(min(torch.get_num_threads(), cpu_limit()))
    generator = Generator(args.checkpoint, args.served_model_name, args.max_model_len, args.max_concurrency)
    application = Api(generator, args.served_model_name, args.default_chat_template_kwargs)
    uvicorn.run(application, host=args.host, port=args.port, lifespan="off", ws="none", log_level="warning")


if __name__ == "__main__":
    main()
