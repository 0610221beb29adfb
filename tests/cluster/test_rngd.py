"""A tiny Llama from apply to a completion, with the rngd image that has none of Furiosa's tools."""

from quantfleet_api.devices import RNGD_RESOURCE
from tests.support.chat import language_model, openai_client
from tests.support.cluster import quantfleet
from tests.support.language_models import FACTS, tiny_model, write_text


def test_a_language_model_is_gated_and_answers_the_openai_client(cluster, models_folder):
    tiny_model(models_folder / "llama")
    write_text(models_folder / "sentences.jsonl")
    cluster.run("chmod", "-R", "a+rX", models_folder)
    cluster.set_npus("node2", {RNGD_RESOURCE: 1})
    key = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "key"},
        "stringData": {"token": "s3cret\n"},
    }
    cluster.apply(
        key, language_model("fables", "pvc://models/llama", server={"tokenSecretRef": {"name": "key"}})
    )

    status = cluster.wait_ready("fables", timeout=400)["status"]

    assert (status["target"], status["gate"]["metric"]) == ("RNGD (Simulated)", "perplexity")
    with openai_client(cluster, "fables", "s3cret") as client:
        answer = client.completions.create(model="fables", prompt="The owl", max_tokens=6, temperature=0)
    assert answer.choices[0].text.strip() == FACTS["owl"]
    assert cluster.request("GET", f"{cluster.service_url('fables')}/v1/models").status_code == 401
    assert quantfleet(cluster, "predict", "fables", "--text=The bee").startswith("The ")
    assert "/sidecar]" in quantfleet(cluster, "logs", "fables")
