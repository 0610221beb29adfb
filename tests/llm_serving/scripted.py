"""The real sidecar, before an engine that a test scripts. It misbehaves in the ways that furiosa-llm's
source shows it can."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import requests

from quantfleet_api.jobs import ArtifactSummary, GateFigures, Unscored
from quantfleet_api.llm_server import GENERATED_TOKENS_METRIC
from quantfleet_operator.plan.rollouts import analysis
from quantfleet_runtime.core.artifact import INFO, ArtifactInfo
from quantfleet_runtime.targets.rngd.self_check import Choice, Prompt, write_prompts
from tests.serving.running import environment, eventually

RIGHT, NEAR, WRONG = 7, 8, 9

_LAUNCH = """
import json, resource, socket, sys
from pathlib import Path
from quantfleet_api.spec.server import SelfCheck, Server
from quantfleet_runtime.llm_serving.sidecar import run_sidecar
from quantfleet_runtime.serving.pod import run_container
from quantfleet_runtime.serving.settings import Settings

resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
folder, descriptor, port, self_check, options = json.loads(sys.argv[1])
def work():
    sections = SelfCheck.model_validate(self_check), Server.model_validate(options)
    run_sidecar(Path(folder), Settings("chat", "r1", True, *sections), socket.socket(fileno=descriptor), port)
sys.exit(run_container(work, folder + "/result"))
"""


def write_artifact(folder, passed=True, target="RNGD"):
    gate = GateFigures(
        passed=passed, metric="perplexity", float_score=9, quantized=9, samples=9, scored_on="Simulation"
    )
    summary = ArtifactSummary(task="TextGeneration", recipe="FP8", gate=gate)
    (folder / INFO).write_text(ArtifactInfo(target=target, summary=summary).as_json())
    choices = [Choice(token=RIGHT, probability=0.5), Choice(token=NEAR, probability=0.45)]
    write_prompts(folder, [Prompt(tokens=[1, 2], steps=[choices])])


def write_unscored(folder, task):
    summary = ArtifactSummary(task=task, recipe="as published", unscored=Unscored(checked=[], not_checked=[]))
    (folder / INFO).write_text(ArtifactInfo(target="RNGD", summary=summary).as_json())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        engine = self.server.engine
        if self.path == "/metrics":
            time.sleep(engine.metrics_seconds)
        engine.generated += engine.busy
        pages = {
            "/v1/models": json.dumps({"data": [{"id": "chat", "created": engine.created}]}),
            "/metrics": f"{GENERATED_TOKENS_METRIC} {engine.generated}\n",
        }
        self._reply(200, pages.get(self.path, ""))

    def do_POST(self):
        engine = self.server.engine
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        engine.headers, engine.requestline = self.headers, self.requestline
        prompt = request.get("prompt")
        if self.path == "/v1/embeddings":
            vectors = ([engine.hears * ("France" in text), 1] for text in request["input"])
            self._reply(200, json.dumps({"data": [{"embedding": vector} for vector in vectors]}))
        elif self.path == "/v1/score":
            scores = (engine.hears * ("France" in text) for text in request["text_2"])
            self._reply(200, json.dumps({"data": [{"score": score} for score in scores]}))
        elif self.path.endswith("/"):  # As FastAPI does.
            self._reply(307, "", location=f"http://{self.headers['host']}{self.path[:-1]}")
        elif prompt == [1, 2]:
            engine.held += not engine.checking.is_set()
            engine.checking.wait()
            self._reply(200, json.dumps({"choices": [{"token_ids": [engine.says]}]}))
        elif prompt == "fault":
            self._reply(400, '{"object":"error","message":"internal server error","code":400}')
        elif prompt == "too long":
            self._reply(400, '{"object":"error","message":"too long","code":400}')
        elif request.get("stream"):
            with contextlib.suppress(OSError):
                self._stream(prompt, request["max_tokens"])
            engine.streams_ended += 1
        else:
            self._reply(200, json.dumps({"choices": [{"text": prompt}]}))

    def _reply(self, status, text, location=None):
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("set-cookie", "caller=first")
            if location:
                self.send_header("location", location)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", len(text))
            self.end_headers()
            self.wfile.write(text.encode())

    def _stream(self, prompt, tokens):
        def chunk(text):
            self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for _ in range(tokens):
            chunk(f"data: {json.dumps({'choices': [{'text': prompt}]})}\n\n")
            time.sleep(0.05)
        if prompt == "fails":
            chunk('data: {"error": {"message": "internal server error"}}\n\n')
        if prompt != "breaks off":
            chunk("data: [DONE]\n\n")
            chunk("")


class ScriptedEngine:
    def __init__(self):
        self.says, self.created, self.generated, self.busy, self.streams_ended = RIGHT, 1, 0, False, 0
        self.checking = threading.Event()
        """Cleared, it holds the self-check's requests."""
        self.checking.set()
        self.hears = 1
        """At 0, its vectors and scores ignore the text."""
        self.port = self.held = self.metrics_seconds = 0
        self.start()

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.engine, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class RunningSidecar:
    def __init__(self, folder, engine, self_check, options, unscored_task=None):
        if unscored_task:
            write_unscored(folder, unscored_task)
        else:
            write_artifact(folder)
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = listener.getsockname()
            self.url = f"http://127.0.0.1:{self.address[1]}"
            settings = json.dumps([str(folder), listener.fileno(), engine.port, self_check, options])
            self.process = subprocess.Popen(
                [sys.executable, "-c", _LAUNCH, settings],
                pass_fds=[listener.fileno()],
                env=environment(QUANTFLEET_TOKEN_FILE=str(folder / "token")),
            )
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def status(self, path="/v2/health/ready"):
        return requests.get(self.url + path, timeout=30).status_code

    def wait(self, status=200):
        eventually(lambda: self.status() == status)
        return self

    def complete(self, prompt, **options):
        return self.client.completions.create(model="chat", prompt=prompt, **options)

    def outcomes(self):
        """As the operator reads them."""
        counts = analysis.parse(requests.get(f"{self.url}/metrics", timeout=30).text)
        return {outcome: count for outcome, count in counts.items() if count and ":" not in outcome}

    def result(self):
        assert self.process.wait(60) == 1
        return json.loads((self.folder / "result").read_text())
