"""Real search models on SQuAD's questions and passages. They take minutes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import quantfleet
from tests.serving.running import running
from tests.support.search_clients import cohere_client, langchain_embeddings, openai_client

pytestmark = pytest.mark.faults

E5 = {"uri": "hf://intfloat/e5-small-v2", "prompts": {"query": "query: ", "document": "passage: "}}
MARCO = {"uri": "hf://cross-encoder/ms-marco-MiniLM-L6-v2"}
QUERY = "How many people live in Berlin?"
PASSAGES = ["Berlin is known for its museums.", "Berlin has 3.5 million inhabitants.", "Cats sleep. " * 300]


@pytest.fixture
def build(tmp_path):
    if not os.environ.get("QUANTFLEET_DATA"):
        pytest.skip("QUANTFLEET_DATA does not name the folder of public data")
    data = {"uri": str(Path(os.environ["QUANTFLEET_DATA"]).resolve() / "squad/xquad.en.json")}

    def run(model, quantization, calibration=None, **gate):
        spec = {
            "target": "CPU",
            "model": model,
            "calibration": {"data": data, "samples": 32, **(calibration or {})},
            "quantization": quantization,
            "gate": {"metric": "ndcg", "maxSamples": 400, **gate},
        }
        manifest = {
            "apiVersion": "quantfleet.dev/v1alpha1",
            "kind": "QuantizedModel",
            "metadata": {"name": "m"},
        }
        quantfleet.build({**manifest, "spec": spec}, tmp_path / "out", cache=False)
        return json.loads((tmp_path / "out/report.json").read_text())

    return run


def test_openai_and_langchain_get_the_vectors_of_sentence_transformers(build, tmp_path):
    from sentence_transformers import SentenceTransformer

    build(E5, {"approach": "None"}, {"samples": 2}, minSamples=10, maxSamples=10, metric="agreement")
    original = SentenceTransformer(E5["uri"].removeprefix("hf://"), prompts=E5["prompts"], device="cpu")
    with running(tmp_path / "out", tmp_path / "controls") as server:
        create = openai_client(server).embeddings.create
        vectors = create(model="e5", input=PASSAGES, extra_body={"input_type": "document"}).data
        np.testing.assert_allclose(
            [v.embedding for v in vectors], original.encode_document(PASSAGES), atol=1e-5
        )
        vector = langchain_embeddings(server, check_embedding_ctx_length=False).embed_query(QUERY)
        np.testing.assert_allclose(vector, original.encode(QUERY), atol=1e-5)


def test_cohere_gets_the_scores_of_sentence_transformers(build, tmp_path):
    from sentence_transformers import CrossEncoder

    report = build(MARCO, {"approach": "None"}, {"samples": 2}, minSamples=10, maxSamples=10)
    assert (report["task"], report["gate"]["float"] > 90) == ("Reranking", True)
    logits = CrossEncoder(MARCO["uri"].removeprefix("hf://"), device="cpu").predict(
        [(QUERY, p) for p in PASSAGES]
    )
    with running(tmp_path / "out", tmp_path / "controls") as server:
        plain = server.post("/predict", json={"text": QUERY, "textPair": PASSAGES}).json()
        np.testing.assert_allclose([answer["score"] for answer in plain], logits, atol=1e-3)
        for version in (1, 2):
            results = (
                cohere_client(server, version).rerank(model="m", query=QUERY, documents=PASSAGES).results
            )
            assert [result.index for result in results] == np.argsort(-logits).tolist()
            expected = 1 / (1 + np.exp(-np.sort(logits)[::-1]))
            np.testing.assert_allclose([result.relevance_score for result in results], expected, rtol=1e-3)


def test_ndcg_refuses_e5_with_one_range_for_each_tensor(build):
    static = {"approach": "Static", "perChannel": False, "searchSeconds": 0}
    gate = build({"uri": E5["uri"]}, static, {"method": "MinMax", "samples": 128})["gate"]
    assert (gate["metric"], gate["samples"], gate["float"] > 90) == ("ndcg", 400, True)
    assert "drop" in gate["failedChecks"]


def test_the_search_finds_a_recipe_for_e5_that_keeps_its_ndcg(build):
    report = build(E5, {"searchSeconds": 90})
    assert report["gate"]["passed"]
    assert report["size"]["quantizedBytes"] < 0.9 * report["size"]["floatBytes"]
