"""A language model behind a real Traefik."""

import pytest

from hack.host import wait_for
from quantfleet_api.devices import RNGD_RESOURCE
from tests.support.chat import language_model, steady_streams
from tests.support.gateway import ADDRESS, running_traefik
from tests.support.language_models import tiny_model, write_text

pytestmark = pytest.mark.faults


def test_no_streamed_completion_is_lost_while_the_route_moves_to_a_new_revision(
    cluster, models_folder, tmp_path
):
    tiny_model(models_folder / "routed-llama")
    write_text(models_folder / "sentences.jsonl")
    cluster.run("chmod", "-R", "a+rX", models_folder)
    cluster.set_npus("node2", {RNGD_RESOURCE: 2})
    url = f"http://{ADDRESS}"
    with running_traefik(cluster, tmp_path / "traefik.log") as gateway:
        serving = {"route": {"parentRefs": [gateway]}, "rollout": {"pauseSeconds": 5, "steps": [50]}}
        cluster.apply(language_model("fables", "pvc://models/routed-llama", **serving))
        old = cluster.wait_ready("fables", timeout=400)["status"]["servingRevision"]["name"]
        wait_for("the route", lambda: cluster.request("GET", f"{url}/v1/models").ok)
        with steady_streams(cluster, "fables", tokens=32, url=url) as outcomes:
            cluster.apply(
                language_model("fables", "pvc://models/routed-llama", labels={"edit": "1"}, **serving)
            )
            new = cluster.wait_ready("fables", timeout=400)["status"]["servingRevision"]["name"]
        assert cluster.items("grpcroutes") == []
    assert (outcomes[0], outcomes[-1], set(outcomes)) == (old, new, {old, new})
