"""OpenAI's, Cohere's and Text Embeddings Inference's routes, through stock clients."""

import math
from concurrent.futures import ThreadPoolExecutor

import cohere
import openai
import pytest
import tiktoken

from quantfleet_runtime.tasks.settings import EmbeddingSettings
from tests.serving import artifacts
from tests.serving.running import running
from tests.support.search_clients import cohere_client, langchain_embeddings, openai_client

DOCUMENTS = ["bad film", "good good", "film", "good"]
LOGITS = [-4, 8, 0, 4]
LONG = "good " * 70


def sigmoid(logit):
    return pytest.approx(1 / (1 + math.exp(-logit)))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """The mean of [CLS] = (0, 0), good = (-2, 2), bad = (2, -2) and film = (0, 0)."""
    settings = {"embedding": EmbeddingSettings(prompts={"query": "good good ", "passage": "bad "})}
    artifact = artifacts.words(tmp_path_factory.mktemp("embedder"), "Embedding", settings)
    with running(artifact, tmp_path_factory.mktemp("controls")) as server:
        yield server


@pytest.fixture(scope="module")
def reranker_artifact(tmp_path_factory):
    return artifacts.words(tmp_path_factory.mktemp("reranker"), "Reranking")


@pytest.fixture(scope="module")
def reranker(reranker_artifact, tmp_path_factory):
    with running(reranker_artifact, tmp_path_factory.mktemp("controls")) as server:
        yield server


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_openais_client_gets_vectors_and_usage(embedder, options):
    texts = ["good", "bad film film"] * 10
    answer = openai_client(embedder).embeddings.create(model="any", input=texts, **options)
    assert [(one.index, one.embedding) for one in answer.data] == list(enumerate([[-1, 1], [0.5, -0.5]] * 10))
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("model", 60, 60)


def test_fewer_dimensions_are_scaled_to_length_one(embedder):
    create = openai_client(embedder).embeddings.create
    assert create(model="any", input="bad film film", dimensions=1).data[0].embedding == [1]
    with pytest.raises(openai.BadRequestError, match="at most 2") as refused:
        create(model="any", input="good", dimensions=3)
    assert refused.value.type == "invalid_request_error"


def test_each_protocol_can_name_a_prompt(embedder):
    named = openai_client(embedder).embeddings.create(
        model="any", input="film", extra_body={"input_type": "query"}
    )
    assert named.data[0].embedding == [-1, 1]
    request = {"inputs": "film film", "prompt_name": "document", "normalize": False}
    assert embedder.post("/embed", json=request).json() == [[0.5, -0.5]]
    plain = embedder.post("/predict", json={"text": ["film"] * 2, "promptName": ["query", ""]})
    assert plain.json() == [{"embedding": [-1, 1]}, {"embedding": [0, 0]}]
    unknown = embedder.post("/embed", json={"inputs": "film", "prompt_name": "title"})
    assert "choose one of query, document, passage" in unknown.json()["error"]


def test_langchain_is_told_how_to_send_text_and_then_works(embedder, monkeypatch):
    # OpenAI's own table would be downloaded.
    ranks = {bytes([byte]): byte for byte in range(256)}
    table = tiktoken.Encoding("bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda name: table)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain_embeddings(embedder).embed_query("good")
    advised = langchain_embeddings(embedder, check_embedding_ctx_length=False)
    assert advised.embed_documents(["good", "bad"]) == [[-1, 1], [1, -1]]
    assert advised.embed_query("good") == [-1, 1]


def test_embed_normalizes_and_truncates_unless_told_not_to(embedder):
    unit = pytest.approx([-(0.5**0.5), 0.5**0.5])
    assert embedder.post("/embed", json={"inputs": ["good", LONG]}).json() == [unit, unit]
    assert embedder.post("/embed", json={"inputs": "good " * 63, "truncate": False}).ok
    for options in ({"truncate": False}, {"truncation_direction": "Left"}):
        refused = embedder.post("/embed", json={"inputs": ["good", LONG], **options})
        assert (refused.status_code, refused.json()["error_type"]) == (422, "Validation")
        assert "input 1 has over 64 tokens" in refused.json()["error"]


@pytest.mark.parametrize("version", [1, 2])
def test_coheres_clients_get_the_best_documents_first(reranker, version):
    answer = cohere_client(reranker, version).rerank(model="any", query="film", documents=DOCUMENTS, top_n=3)
    assert [(r.index, r.relevance_score) for r in answer.results] == [
        (n, sigmoid(LOGITS[n])) for n in (1, 3, 2)
    ]
    assert (answer.meta.api_version.version, answer.meta.tokens.input_tokens) == (str(version), 18)
    assert answer.meta.warnings is None


def test_documents_that_all_round_to_full_relevance_keep_their_order_and_long_ones_are_named(reranker):
    answer = cohere_client(reranker).rerank(model="any", query="film", documents=["good " * 20, LONG])
    assert [(result.index, result.relevance_score) for result in answer.results] == [(1, 1), (0, 1)]
    assert answer.meta.warnings == ["1 of the documents were cut to the model's length"]


def test_version_1_ranks_and_returns_documents_with_fields(reranker):
    documents = [{"title": "bad", "text": "good", "tags": ["a"]}, {"title": "good", "text": "film"}]
    rerank = cohere_client(reranker, 1).rerank
    by_text = rerank(query="film", documents=documents, return_documents=True).results
    assert [(result.index, result.document.text) for result in by_text] == [(0, "good"), (1, "film")]
    assert by_text[0].document.tags == ["a"]
    assert rerank(query="film", documents=documents, rank_fields=["title", "text"]).results[0].index == 1
    with pytest.raises(cohere.BadRequestError, match="document 0 has no body"):
        rerank(query="film", documents=documents, rank_fields=["body"])


def test_rerank_gives_raw_scores_and_texts_on_request(reranker):
    request = {"query": "film", "texts": DOCUMENTS[:2]}
    usual = reranker.post("/rerank", json=request).json()
    assert usual == [{"index": 1, "score": sigmoid(8)}, {"index": 0, "score": sigmoid(-4)}]
    raw = reranker.post("/rerank", json=request | {"raw_scores": True, "return_text": True}).json()
    assert raw[0] == {"index": 1, "score": 8, "text": "good good"}


def test_a_reranker_needs_its_pair(reranker):
    assert reranker.post("/predict", json={"text": "film", "textPair": "good"}).json() == {"score": 4}
    alone = reranker.post("/predict", json={"text": "good"})
    assert (alone.status_code, "takes text, textPair" in alone.json()["error"]) == (400, True)


@pytest.mark.parametrize(
    ("path", "body", "status", "keys"),
    [
        ("/v1/embeddings", b'{"input": []}', 400, ["error"]),
        ("/v1/embeddings", b'{"input": [1, 2]}', 400, ["error"]),
        ("/v1/embeddings", b'{"input": ["a", null]}', 400, ["error"]),
        ("/v1/embeddings", b'{"input": "a", "encoding_format": "hex"}', 400, ["error"]),
        ("/v1/embeddings", b'{"input": "\xff"}', 400, ["error"]),
        ("/embed", b'{"inputs": []}', 400, ["error", "error_type"]),
        ("/embed", b"[" * 100_000, 422, ["error", "error_type"]),
        ("/embed", b'{"inputs": [' + b'"",' * 65_536 + b'""]}', 413, ["error", "error_type"]),
        ("/rerank", b'{"query": "a", "texts": ["b"]}', 424, ["error", "error_type"]),
        ("/v2/rerank", b'{"query": "a", "documents": ["b"]}', 404, ["id", "message"]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_requests_get_their_protocols_error_and_are_counted(embedder, path, body, status, keys):
    before = embedder.outcomes().get("invalid", 0)
    response = embedder.post(path, data=body)
    assert (response.status_code, list(response.json())) == (status, keys)
    assert embedder.outcomes()["invalid"] == before + 1


def test_the_token_the_queue_and_the_limits_hold_for_these_routes_too(start, reranker_artifact, tmp_path):
    (tmp_path / "token").write_text("secret")
    server = start(
        reranker_artifact,
        env={"QUANTFLEET_TOKEN_FILE": str(tmp_path / "token")},
        tokenSecretRef={"name": "token"},
        maxPendingRequests=1,
        maxRequestBytes=1024,
    )
    request = {"model": "any", "query": "film", "documents": DOCUMENTS}
    with pytest.raises(cohere.UnauthorizedError):
        cohere_client(server, key="wrong").rerank(**request)
    with pytest.raises(openai.AuthenticationError) as refused:
        openai_client(server, "wrong").embeddings.create(model="any", input="good")
    assert refused.value.code == "invalid_api_key"
    with pytest.raises(openai.NotFoundError, match=r"needs model\.task: Embedding"):
        openai_client(server, "secret").embeddings.create(model="any", input="good")
    rerank = cohere_client(server, key="secret").rerank
    with pytest.raises(cohere.core.ApiError, match="maxRequestBytes"):
        rerank(**request | {"documents": [LONG] * 4})
    with ThreadPoolExecutor(1) as callers:
        with server.engine("hang"):
            taken = callers.submit(rerank, **request)
            server.wait_for_pending(1)
            with pytest.raises(cohere.TooManyRequestsError) as full:
                rerank(**request)
            assert full.value.headers["retry-after"] == "1"
            assert server.post("/rerank", json={}).json()["error_type"] == "Overloaded"
        assert taken.result().results[0].index == 1
    outcomes = server.outcomes()
    assert (outcomes["success"], outcomes["rejected"], sum(outcomes.values())) == (1, 2, 7)


def test_the_openapi_document_has_the_models_own_routes(embedder, reranker):
    own = {"/embed", "/v1/embeddings"}, {"/rerank", "/v1/rerank", "/v2/rerank"}
    for server, routes in zip((embedder, reranker), own, strict=True):
        paths = server.get("/openapi.json").json()["paths"]
        assert paths.keys() & set.union(*own) == routes
    schema = paths["/v2/rerank"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert schema["required"] == ["query", "documents"]
