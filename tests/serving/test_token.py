import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.serving.running import eventually, running, tokens


def bearer(token):
    return {"headers": {"authorization": f"Bearer {token}"}}


@pytest.fixture(scope="module")
def guarded(words_artifact, tmp_path_factory):
    controls = tmp_path_factory.mktemp("controls")
    (controls / "token").write_text("first\n")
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
