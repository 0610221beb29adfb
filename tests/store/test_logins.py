"""Logging in to hosted registries, and trusting their CAs. tests/support/registry_quirks.py stands in."""

import base64
import json
import os

import pytest
import requests

from quantfleet_api.failures import Cause
from quantfleet_api.jobs import STORE_CA_VARIABLE
from quantfleet_runtime.store import open_store, pull_artifact
from quantfleet_runtime.store.cache import StoreCache
from quantfleet_runtime.store.credentials import Login, login_for
from quantfleet_runtime.store.layout import Layout
from tests.support import registry_quirks as quirks
from tests.support.folders import contents, refusal, write
from tests.support.registry import PASSWORD, USER, docker_config
from tests.support.tls import server_context

SMALL = {"model.onnx": b"weights"}


def round_trip(store, tmp_path):
    digest = store.push(write(tmp_path / "in", SMALL), "tag")
    store.pull(digest, tmp_path / "out")
    assert contents(tmp_path / "out") == SMALL
    return digest


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """Writes Docker's config, and the helper `test` that knows one key."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'docker'}{os.pathsep}{os.environ['PATH']}")

    def log_in(config, key="", user="", secret=""):
        answer = json.dumps({"Username": user, "Secret": secret})
        helper = f"#!/bin/sh\n[ \"$(cat)\" = '{key}' ] && echo '{answer}'\n"
        files = {"config.json": json.dumps(config).encode(), "docker-credential-test": helper.encode()}
        (write(tmp_path / "docker", files) / "docker-credential-test").chmod(0o755)

    return log_in


def test_harbor_takes_a_push_that_it_refuses_to_a_client_with_cookies(hosted, tmp_path):
    harbor = hosted(quirks.harbor_cookies, quirks.Tokens())
    with requests.Session() as browser:
        browser.get(f"{harbor.url}/v2/a/tags/list")
        assert "CSRF" in browser.post(f"{harbor.url}/v2/a/blobs/uploads/").text
    round_trip(harbor.store, tmp_path)


@pytest.mark.parametrize("kept_in", ["file", "helper"])
def test_azures_identity_token_is_exchanged(hosted, docker, tmp_path, kept_in):
    azure = hosted(quirks.AzureTokens())
    if kept_in == "file":
        nobody = base64.b64encode(b"00000000-0000-0000-0000-000000000000:").decode()
        docker({"auths": {azure.host: {"auth": nobody, "identitytoken": quirks.REFRESH_TOKEN}}})
    else:
        docker({"auths": {azure.host: {}}, "credsStore": "test"}, azure.host, "<token>", quirks.REFRESH_TOKEN)
    round_trip(open_store(azure.repository), tmp_path)

    docker({"auths": {azure.host: {"identitytoken": "hunter2"}}})
    failure = refusal(open_store(azure.repository).resolve, "tag")
    assert failure.cause is Cause.STORE_DENIED
    assert "hunter2" not in failure.message


@pytest.mark.parametrize("host", ["docker.io", "registry-1.docker.io"])
@pytest.mark.parametrize(
    "config", [{"credsStore": "test"}, {"credHelpers": {"https://index.docker.io/v1/": "test"}}]
)
def test_a_helper_is_asked_for_docker_hub_by_its_index_url(docker, host, config):
    docker(config, "https://index.docker.io/v1/", USER, PASSWORD)
    assert login_for(host, None) == Login(USER, PASSWORD)


def test_a_helpers_password_beats_a_saved_one_and_a_secret_runs_no_helper(docker, tmp_path):
    config = json.loads(docker_config("ecr.test", "stale")) | {"credHelpers": {"ecr.test": "test"}}
    docker(config, "ecr.test", USER, "fresh")
    secret = write(tmp_path / "secret", {".dockerconfigjson": json.dumps(config).encode()})
    assert [login_for("ecr.test", mounted).password for mounted in (None, secret)] == ["fresh", "stale"]


def test_an_expired_password_is_named_and_a_renewed_secret_is_picked_up(hosted, tmp_path):
    ecr = hosted(password := quirks.EcrPassword())
    digest = round_trip(ecr.store, tmp_path)
    password.current = "twelve hours later"
    failure = refusal(ecr.store.push, tmp_path / "in", "other")
    assert failure.cause is Cause.STORE_DENIED
    assert "expired" in failure.message
    assert "store.renewal" in failure.message
    write(ecr.secret, {".dockerconfigjson": docker_config(ecr.host, password.current).encode()})
    assert ecr.store.push(tmp_path / "in", "other") == digest


def test_a_repository_that_must_be_made_first_is_named_at_once(hosted, pauses, tmp_path):
    ecr = hosted(quirks.ecr_without_the_repository)
    failure = refusal(ecr.store.push, write(tmp_path / "in", SMALL), "tag")
    assert f"create {ecr.name} there" in failure.message
    assert (failure.cause.transient, pauses) == (False, [])
    ecr.quirks.clear()
    round_trip(ecr.store, tmp_path)


@pytest.mark.parametrize("first", ["push", "cache", "copy"])
def test_quay_takes_the_first_write_to_a_new_repository(hosted, tmp_path, first):
    quay, local = hosted(quirks.QuayTokens()), Layout(tmp_path / "layout")
    digest = local.push(write(tmp_path / "in", SMALL), "tag")
    if first == "push":
        quay.store.push(tmp_path / "in", "tag")
    elif first == "cache":
        StoreCache(quay.store)("step", {}, tmp_path / "made", lambda: write(tmp_path / "made", SMALL))
    else:
        local.copy(digest, quay.store, "tag")
    pull_artifact(quay.repository, digest, tmp_path / "served", quay.secret, None)
    assert contents(tmp_path / "served") == SMALL


def test_a_reader_never_asks_to_push_and_so_makes_no_repository(hosted):
    quay = hosted(tokens := quirks.QuayTokens())
    assert refusal(quay.store.resolve, "tag").cause is Cause.STORE_DENIED
    assert set(tokens.scopes) == {f"repository:{quay.name}:pull"}


def test_netrc_replaces_no_token_even_after_a_redirect(hosted, tmp_path):
    def moves(call):
        return (307, {"Location": f"{call.path}?moved"}, b"") if call.target.endswith("/tag") else None

    (tmp_path / "netrc").write_text("machine 127.0.0.1 login other password wrong")
    registry = hosted(quirks.Tokens(), moves)
    assert round_trip(registry.store, tmp_path) == registry.store.resolve("tag")


def test_netrc_gives_the_login_where_nothing_else_does(hosted, tmp_path):
    registry = hosted(password := quirks.EcrPassword())
    password.current = "secret"
    (tmp_path / "netrc").write_text("default login me password secret")
    assert refusal(open_store(registry.repository).resolve, "tag").cause is Cause.STORE_DENIED
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret")
    round_trip(open_store(registry.repository), tmp_path)


def test_the_storage_behind_a_registry_gets_no_credentials(hosted, tmp_path):
    storage = hosted()

    def hands_over(call):
        downloads = call.method == "GET" and "/blobs/" in call.path
        return (307, {"Location": storage.url + call.path}, b"") if downloads else None

    registry = hosted(quirks.Tokens(), hands_over)
    digest = round_trip(registry.store, tmp_path)
    storage.quirks.append(quirks.Tokens())
    assert refusal(registry.store.pull, digest, tmp_path / "again").cause is Cause.STORE_DENIED
    assert {call.headers["Authorization"] for call in storage.calls} == {None}


@pytest.mark.parametrize("given_in", ["chart", "secret", "docker", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_private_ca_is_trusted_once_it_is_given(hosted, tmp_path, monkeypatch, given_in):
    registry = hosted(quirks.Tokens(), tls=server_context(tmp_path))
    failure = refusal(registry.store.resolve, "tag")
    assert failure.cause is Cause.STORE_DENIED
    assert all(fix in failure.message for fix in ("store.caBundle", "ca.crt", "SSL_CERT_FILE"))

    authority, secret = (tmp_path / "ca.crt").read_bytes(), registry.secret
    if given_in == "chart":
        monkeypatch.setenv(STORE_CA_VARIABLE, authority.decode())
    elif given_in == "secret":
        write(secret, {"ca.crt": "# Société\n".encode() + authority})
    elif given_in == "docker":
        login = docker_config(registry.host).encode()
        write(tmp_path / "docker", {f"certs.d/{registry.host}/ca.crt": authority, "config.json": login})
        secret = None
    else:
        monkeypatch.setenv(given_in, str(tmp_path / "ca.crt"))
    round_trip(open_store(registry.repository, secret), tmp_path)


def test_a_private_ca_is_trusted_through_a_proxy(hosted, tmp_path, monkeypatch):
    registry = hosted(tls=server_context(tmp_path))
    monkeypatch.setenv(STORE_CA_VARIABLE, (tmp_path / "ca.crt").read_text())
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with quirks.with_quirks(registry.host) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        round_trip(open_store(registry.repository), tmp_path)
    assert {call.method for call in proxy.calls} == {"CONNECT"}


def test_a_trusted_ca_vouches_for_no_other_name_and_garbage_is_named(hosted, tmp_path):
    registry = hosted(tls=server_context(tmp_path))
    write(registry.secret, {"ca.crt": (tmp_path / "ca.crt").read_bytes()})
    misnamed = open_store(registry.repository.replace("127.0.0.1", "localhost"), registry.secret)
    assert "TLS to localhost" in refusal(misnamed.resolve, "tag").message
    write(registry.secret, {"ca.crt": b"ca.pem"})
    assert "ca.crt is not a PEM" in refusal(open_store, registry.repository, registry.secret).message
