"""The chart's CronJob, with AWS's own CLI and a real API server. ECR's API is a stand-in on loopback."""

import base64
import json
import os
import secrets
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hack import release
from hack.host import Problem
from quantfleet_api.failures import Cause
from quantfleet_runtime.store.credentials import Login, login_for
from tests.support import registry_quirks as quirks
from tests.support.folders import refusal, write
from tests.support.programs import program
from tests.support.registry import docker_config

KEY_ID = "AKIAEXAMPLE"
ECR = "123456789012.dkr.ecr.eu-west-2.amazonaws.com"


class EcrApi(BaseHTTPRequestHandler):
    """GetAuthorizationToken, for one key in one region."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        key, _, region, service, _ = self.headers["Authorization"].split("=")[1].split("/")
        action = self.headers["X-Amz-Target"].rpartition(".")[2]
        known = (key, region, service, action) == (KEY_ID, "eu-west-2", "ecr", "GetAuthorizationToken")
        token = base64.b64encode(f"AWS:{self.server.password}".encode()).decode()
        granted = {"authorizationData": [{"authorizationToken": token}]}
        body = json.dumps(granted if known else {"__type": "UnrecognizedClientException"}).encode()
        self.send_response_only(200 if known else 400)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def ecr_api():
    with HTTPServer(("127.0.0.1", 0), EcrApi) as server:
        server.password = secrets.token_urlsafe(1200)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Renewal:
    """Installs the CronJob, and runs its containers' commands here, with its service account's rights."""

    def __init__(self, control_plane, folder, teams, url, **renewal):
        self.system, self._folder = control_plane.new_namespace("system"), folder
        renewal["namespaces"] = [team.namespace for team in teams]
        values = {"store": {"url": url, "secretName": "registry", "renewal": renewal}}
        only = ("--values=-", "--show-only=templates/store-renewal.yaml")
        objects = self.system.helm("template", "qf", release.CHART, *only, stdin=json.dumps(values))
        control_plane.run("kubectl", "apply", "--warnings-as-errors", "-f", "-", stdin=objects)
        job = self.system.get("cronjob", "qf-login")["spec"]["jobTemplate"]["spec"]
        self._pod = job["template"]["spec"]
        config = json.loads(control_plane.kubeconfig.read_text())
        token = self.system.kubectl("create", "token", self._pod["serviceAccountName"]).strip()
        config["users"][0]["user"] = {"token": token}
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))

    def fetch(self, *more):
        return self._run(self._pod["initContainers"][0], *more)

    def renew(self):
        with self.system.network():
            return self._run(self._pod["containers"][0])

    def _run(self, container, *more):
        def here(word):
            return sys.executable if word == "python" else word.replace("/tmp", str(self._folder))

        environment = {entry["name"]: here(entry["value"]) for entry in container.get("env", [])}
        if container["name"] == "renew":
            environment |= {"KUBECONFIG": str(self.kubeconfig), "PYTHONPATH": os.getenv("PYTHONPATH", "")}
        command = [*map(here, container["command"] + container["args"]), *more]
        return subprocess.run(
            command, env={"PATH": "/usr/bin:/bin", **environment}, capture_output=True, text=True, timeout=120
        )


def team_with(control_plane, files):
    team = control_plane.new_namespace()
    team.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "registry"}, "stringData": files})
    return team


def mount(team, folder):
    data = team.get("secret", "registry")["data"]
    return write(folder, {name: base64.b64decode(content) for name, content in data.items()})


def keys(key_id=KEY_ID):
    return [{"name": "AWS_ACCESS_KEY_ID", "value": key_id}, {"name": "AWS_SECRET_ACCESS_KEY", "value": "x"}]


def test_ecr_needs_no_option_but_its_namespaces_and_an_identity(control_plane, ecr_api, tmp_path):
    program("/usr/bin/aws")
    logins = {"auths": json.loads(docker_config(f"https://{ECR}", "stale"))["auths"]}
    logins["auths"] |= json.loads(docker_config("other.test", "kept"))["auths"]
    team = team_with(control_plane, {".dockerconfigjson": json.dumps(logins), "ca.crt": "kept"})
    endpoint = f"--endpoint-url=http://127.0.0.1:{ecr_api.server_port}"

    stranger = Renewal(control_plane, tmp_path, [team], f"oci://{ECR}/ml", env=keys("AKIAOTHER"))
    refused = stranger.fetch(endpoint)
    assert (bool(refused.returncode), "UnrecognizedClientException" in refused.stderr) == (True, True)

    renewal = Renewal(control_plane, tmp_path, [team], f"oci://{ECR}/ml", env=keys())
    for done in (renewal.fetch(endpoint), renewal.renew()):
        assert done.returncode == 0, done.stderr
        assert ecr_api.password not in done.stdout + done.stderr
    secret = mount(team, tmp_path / "mounted")
    assert login_for(ECR, secret) == Login("AWS", ecr_api.password)
    assert login_for("other.test", secret).password == (secret / "ca.crt").read_text() == "kept"


def test_a_store_whose_password_expired_works_again_and_other_secrets_are_out_of_reach(
    control_plane, hosted, tmp_path
):
    registry = hosted(password := quirks.EcrPassword())
    login = {".dockerconfigjson": docker_config(registry.host)}
    team, unlisted = team_with(control_plane, login), team_with(control_plane, login)
    lacking, garbled = control_plane.new_namespace(), team_with(control_plane, {"token": "x"})
    digest = registry.store.push(write(tmp_path / "in", {"model": b"a"}), "tag")
    password.current = "twelve-hours-later"
    assert refusal(registry.store.resolve, "tag").cause is Cause.STORE_DENIED

    command = ["echo", password.current]
    renewal = Renewal(control_plane, tmp_path, [lacking, garbled, team], registry.url, command=command)
    renewal.fetch()
    done = renewal.renew()
    assert done.returncode == 1
    assert f"make it with `kubectl -n {lacking.namespace} create secret docker-registry" in done.stderr
    assert f"{garbled.namespace}/registry: it holds no Docker config" in done.stderr
    mount(team, registry.secret)
    assert registry.store.resolve("tag") == digest

    for kube, *command in [
        (unlisted, "get", "secret", "registry"),
        (team, "get", "secrets"),
        (lacking, "create", "secret", "generic", "registry"),
    ]:
        with pytest.raises(Problem, match=r"[Ff]orbidden"):
            kube.kubectl(f"--kubeconfig={renewal.kubeconfig}", *command)


@pytest.mark.parametrize("command", [["true"], ["printf", "usage: login\\n  --help\\n"]])
def test_what_is_not_a_password_replaces_none(control_plane, tmp_path, command):
    team = team_with(control_plane, {".dockerconfigjson": docker_config("corp.test", "good")})
    renewal = Renewal(control_plane, tmp_path, [team], "oci://corp.test/ml", command=command)
    renewal.fetch()
    done = renewal.renew()
    assert (done.returncode, "must print the password alone" in done.stderr) == (1, True)
    assert login_for("corp.test", mount(team, tmp_path / "mounted")).password == "good"
