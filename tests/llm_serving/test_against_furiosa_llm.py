"""No device is needed to hold our flags, fields and metric names against the real package."""

import ast
import json
import subprocess
import sys
from importlib import metadata
from typing import get_args

import pytest

from hack.host import ROOT
from quantfleet_api import llm_server
from quantfleet_api.spec.server import Server
from quantfleet_operator.settings import Images
from quantfleet_runtime.llm_serving.simulator import protocol
from quantfleet_runtime.llm_serving.simulator.metrics import EngineMetrics
from tests.operator.serving.parts import artifact

pytestmark = pytest.mark.rngd

_PARSE = """
import argparse, json, sys, unittest.mock
sys.path.append(sys.argv[1])
# The options for pictures, which we never pass, import libraries that only serving needs.
sys.modules["furiosa_llm.mm_options"] = unittest.mock.Mock()
from furiosa_llm.cli import serve
parser = argparse.ArgumentParser(allow_abbrev=False)
serve.add_serve_args(parser)
names = {"tools": serve.TOOL_PARSER_NAMES, "reasoning": serve.REASONING_PARSER_NAMES}
print(json.dumps(vars(parser.parse_args(sys.argv[2:])) | names, default=str))
"""


@pytest.fixture(scope="module")
def packages():
    return next((ROOT / ".venv-rngd").glob("lib/python*/site-packages"))


def test_the_image_is_of_the_release_whose_tools_compile_the_kernels(packages):
    (installed,) = metadata.distributions(name="furiosa-llm", path=[str(packages)])
    assert Images.model_fields["furiosa_llm"].default.endswith(f":{installed.version}")


def test_its_own_parser_takes_our_command_line(packages):
    options = Server.model_validate(
        {
            "maxBatchSize": 4,
            "toolCallParser": "hermes",
            "reasoningParser": "qwen3",
            "pipelineParallelSize": 2,
            "chatTemplateKwargs": {"enable_thinking": False, "price": "$(HOME)"},
        }
    )
    arguments = llm_server.engine_arguments(
        "/a", "chat", artifact("good", rngds=1).summary, options, copies=3
    )
    parsed = json.loads(subprocess.check_output([sys.executable, "-c", _PARSE, packages, *arguments]))
    expected = {
        "model": "/a/checkpoint",
        "fxb": "/a/kernels.fxb",
        "served_model_name": "chat",
        "host": "127.0.0.1",
        "max_concurrency": 4,
        "max_model_len": 4096,
        "pipeline_parallel_size": 2,
        "data_parallel_size": 3,
        "default_chat_template_kwargs": {"enable_thinking": False, "price": "$(HOME)"},
        "enable_auto_tool_choice": True,
        "allowed_media_domains": ["none.invalid"],
    }
    assert expected.items() <= parsed.items()
    for field, known in (("tool_call_parser", "tools"), ("reasoning_parser", "reasoning")):
        assert set(get_args(get_args(Server.model_fields[field].annotation)[0])) <= set(parsed[known])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(protocol.CompletionRequest, "CompletionRequest"), (protocol.ChatRequest, "ChatCompletionRequest")],
)
def test_it_has_every_field_that_the_simulator_reads(packages, ours, theirs):
    source = ast.parse((packages / "furiosa_llm/server/protocol.py").read_text())
    (request,) = (node for node in source.body if getattr(node, "name", "") == theirs)
    fields = {node.target.id for node in request.body if isinstance(node, ast.AnnAssign)}
    assert set(ours.__struct_fields__) - {"tools"} <= fields


def test_its_engine_has_every_metric_that_the_simulator_shows(packages):
    (library,) = (packages / "furiosa").glob("llm_native*.so")
    code, lines = library.read_bytes(), EngineMetrics("m").render().decode().splitlines()
    names = {line.split()[2] for line in lines if line.startswith("# TYPE") and "_created" not in line}
    assert {llm_server.TOKEN_LATENCY_METRIC, llm_server.GENERATED_TOKENS_METRIC} <= names
    # Its exporter adds the unit to the name.
    assert [name for name in names if name.removesuffix("_seconds").encode() not in code] == []
