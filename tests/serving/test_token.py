import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from quantfleet_api.failures import Failure
from quantfleet_runtime.serving import auth
from tests.serving.mounted_secret import write_secret
from tests.serving.running import eventually, running, tokens


def bearer(token):
    return {"headers": {"authorization": f"Bearer {token}"}}


@pytest.fixture(scope="module")
def guarded(words_artifact, tmp_path_factory):
    controls = tmp_path_factory.mktemp("controls")
    (controls / "token").write_text("first\n")
    (controls / "username").write_text("wrong")
    env = {"QUANTFLEET_TOKEN_FILE": str(controls / "token")}
    with running(words_artifact, controls, env=env, tokenSecretRef={"name": "token"}) as server:
        yield server


@pytest.mark.parametrize("credentials", [{}, bearer("wrong"), {"headers": {"authorization": "Bearer"}}])
def test_without_the_token_only_health_and_metrics_answer(guarded, credentials):
    assert guarded.post(json=tokens(3), **credentials).status_code == 401
    assert guarded.get("/v2/models/model", **credentials).headers["WWW-Authenticate"] == "Bearer"
    assert guarded.over_grpc(**credentials) == "UNAUTHENTICATED"
    assert all(guarded.get(path).ok for path in ("/v2/health/live", "/v2/health/ready", "/metrics"))
    with triton.InferenceServerClient(guarded.grpc) as client:
        assert client.is_server_ready()
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.get_model_metadata("model", **credentials)
    assert guarded.outcomes().keys() - {"success"} == {"unauthenticated"}


def test_a_rotated_token_takes_over_without_a_restart(guarded):
    assert guarded.post(json=tokens(3), **bearer("first")).ok
    (guarded.controls / "token").write_text("second")
    eventually(lambda: guarded.post(json=tokens(3), **bearer("second")).ok)
    assert guarded.over_grpc(**bearer("second")) == "positive"
    assert guarded.post(json=tokens(3), **bearer("first")).status_code == 401


def test_a_callers_token_is_rotated_with_no_failed_request(start, words_artifact, tmp_path):
    secret = write_secret(tmp_path / "secret", {"shop": "old\n", "batch": "other"})
    env = {"QUANTFLEET_TOKEN_FILE": str(secret)}
    server = start(words_artifact, env=env, tokenSecretRef={"name": "callers", "allKeys": True})

    def accepts(token, *, and_always):
        assert server.post(json=tokens(3), **bearer(and_always)).ok
        assert server.over_grpc(**bearer(and_always)) == "positive"
        return server.post(json=tokens(3), **bearer(token)).ok

    assert not accepts("new", and_always="old")
    write_secret(secret, {"shop": "old", "shop-2": "new", "batch": "other"})
    eventually(lambda: accepts("new", and_always="old"))
    write_secret(secret, {"shop-2": "new", "batch": "other"})
    eventually(lambda: not accepts("old", and_always="new"))
    assert accepts("other", and_always="new")
    assert server.over_grpc(**bearer("old")) == "UNAUTHENTICATED"


@pytest.fixture
def secret(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_TOKEN_FILE", str(tmp_path / "secret"))
    monkeypatch.setattr(auth, "_REREAD_SECONDS", -1)
    return tmp_path / "secret"


def test_empty_and_hidden_keys_are_no_tokens_and_the_last_caller_can_be_revoked(secret):
    write_secret(secret, {"shop": "good", "blank": " \n", ".hidden": "hidden"})
    token = auth.BearerToken()
    sent = [b"bearer good", b"Basic good", b"Bearer ", b"", b"Bearer hidden", b"Bearer shop"]
    assert [token.caller(authorization) for authorization in sent] == ["shop", None, None, None, None, None]
    write_secret(secret, {})
    assert token.caller(b"Bearer good") is None
    with pytest.raises(Failure, match="a key for each caller"):
        auth.BearerToken()


def test_a_token_outlasts_the_moment_in_which_its_link_leads_nowhere(secret):
    write_secret(secret, {"shop": "good"})
    token = auth.BearerToken()
    (secret / "..data").unlink()
    assert token.caller(b"Bearer good") == "shop"
