"""Models that sentence-transformers and transformers saved, built and compared with their own answers."""

import json

import numpy as np
import pytest
import yaml

import quantfleet
from quantfleet_api.failures import Failure
from quantfleet_cli.main import main
from tests.models.test_pytorch_models import TEXTS, one_layer, saved, tokens, write_lines
from tests.support.preparing import ask, float_scores, run_prepare
from tests.support.training import tiny_bert_config

pytestmark = pytest.mark.slow

PROMPTS = {"query": "today ", "document": "a film "}


def embedder(folder, flipped=False):
    import torch
    from sentence_transformers import SentenceTransformer

    saved(folder, "BertModel")
    model = SentenceTransformer(str(folder), prompts=PROMPTS, device="cpu", local_files_only=True)
    if flipped:  # Another model that searches exactly as well.
        norm = model[0].auto_model.encoder.layer[-1].output.LayerNorm
        with torch.no_grad():
            norm.weight[::2] *= -1
    model.save(str(folder), create_model_card=False)
    return model


def build(folder, model, data, name, after=None, task=None, **gate):
    spec = {
        "target": "CPU",
        "model": {"uri": str(model), "task": task},
        "calibration": {"data": {"uri": str(data)}, "samples": 4},
        "quantization": {"approach": "None"},
        "gate": {"data": {"uri": str(data)}, "minSamples": 8, **gate},
    }
    manifest = {"apiVersion": "quantfleet.dev/v1alpha1", "kind": "QuantizedModel", "metadata": {"name": "m"}}
    quantfleet.build({**manifest, "spec": spec}, folder / name, baseline=after and folder / after)
    return json.loads((folder / name / "report.json").read_text())


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_CACHE", str(tmp_path / "cache"))


def test_an_embedder_is_gated_on_beir_with_its_prompts_and_another_needs_a_new_index(tmp_path):
    original, data = embedder(tmp_path / "first"), tmp_path / "beir"
    (data / "qrels").mkdir(parents=True)
    queries, corpus = TEXTS[:12], TEXTS[12:]
    for name, texts in (("queries", queries), ("corpus", corpus)):
        write_lines(data / f"{name}.jsonl", [{"_id": str(n), "text": text} for n, text in enumerate(texts)])
    asked = original.encode_query(queries)
    third = original.similarity(asked, original.encode_document(corpus)).argsort(descending=True)[:, 2]
    (data / "qrels/test.tsv").write_text("".join(f"{q}\t{d}\t1\n" for q, d in enumerate(third.tolist())))

    first = build(tmp_path, tmp_path / "first", data, "old")["gate"]
    assert (first["metric"], first["float"], first["passed"]) == ("ndcg", pytest.approx(50), True)
    assert first["otherMetrics"]["mrr"]["float"] == pytest.approx(100 / 3)
    with quantfleet.load(tmp_path / "old") as served:
        vector = served.predict(text=queries[0], promptName="query")["embedding"]
    np.testing.assert_allclose(vector, asked[0], atol=1e-5)

    embedder(tmp_path / "second", flipped=True)
    report = build(tmp_path, tmp_path / "second", data, "new", after="old")
    baseline = report["gate"]["baseline"]
    assert (report["gate"]["passed"], baseline["dropPoints"], baseline["index"]["rebuild"]) == (True, 0, True)
    assert report["warnings"][0].startswith("rebuild your search index")
    assert "search index" in (tmp_path / "new/report.html").read_text()


def test_a_cross_encoder_is_a_reranker_and_can_replace_what_served_as_a_classifier(tmp_path, capsys):
    import torch
    from sentence_transformers import CrossEncoder

    saved(tmp_path / "model", "BertForSequenceClassification", one_layer(["LABEL_0"]))
    original = CrossEncoder(str(tmp_path / "model"), device="cpu", local_files_only=True)
    original.save(str(tmp_path / "model"), create_model_card=False)
    queries, passages = TEXTS[:14], TEXTS[14:28]
    pairs = [(query, passage) for query in queries for passage in passages]
    logits = original.predict(pairs, activation_fn=torch.nn.Identity()).reshape(14, 14)
    rows = [
        {"query": query, "passage": passage, "label": int(logit == scores.max())}
        for query, scores in zip(queries, logits, strict=True)
        for passage, logit in zip(passages, scores, strict=True)
    ]
    data = write_lines(tmp_path / "rows.jsonl", rows)

    old = build(tmp_path, tmp_path / "model", data, "old", task="TextClassification")
    assert (old["task"], old["gate"]["metric"]) == ("TextClassification", "spearman")
    report = build(tmp_path, tmp_path / "model", data, "new", "old", metric="mrr", baseline={})
    gate = report["gate"]
    assert (report["task"], gate["samples"], gate["float"], gate["passed"]) == ("Reranking", 14, 100, True)
    assert gate["baseline"]["serving"] == 100
    for name in ("old", "new"):
        with quantfleet.load(tmp_path / name) as served:
            scores = [answer["score"] for answer in served.predict(text=queries[0], textPair=passages)]
        np.testing.assert_allclose(scores, logits[0], atol=1e-4)

    with pytest.raises(Failure, match=r"model\.task: TextClassification if the model scores single texts"):
        run_prepare(tmp_path, tmp_path / "model", write_lines(tmp_path / "a.jsonl", [{"text": "a film"}]))
    many = [{"question": f"{text} {n}", "context": text} for text in TEXTS for n in range(6)]
    capsys.readouterr()
    main(["init", str(tmp_path / "model"), "--data", str(write_lines(tmp_path / "many.jsonl", many))])
    spec = yaml.safe_load(capsys.readouterr().out)["spec"]
    assert (spec["model"]["task"], spec["gate"]["metric"]) == ("Reranking", "ndcg")


@pytest.mark.parametrize("kind", ["regression", "multi_label_classification"])
def test_a_head_with_several_outputs_is_scored_on_a_column_for_each(tmp_path, kind):
    names = ["joy", "fear", "calm"]
    config = tiny_bert_config(names, num_hidden_layers=1, initializer_range=0.2, problem_type=kind)
    logits = saved(tmp_path / "model", "BertForSequenceClassification", config)(**tokens(TEXTS, padding=True))
    values = logits.logits if kind == "regression" else (logits.logits > 0).int()
    rows = [
        {"text": t, **dict(zip(names, v, strict=True))} for t, v in zip(TEXTS, values.tolist(), strict=True)
    ]

    prepared = run_prepare(tmp_path, tmp_path / "model", write_lines(tmp_path / "rows.jsonl", rows))

    assert list(float_scores(prepared).values()) == pytest.approx([100] * (2 if kind == "regression" else 3))
    (answer,) = ask(prepared, {"text": TEXTS[0]})
    expected = names if kind == "regression" else [name for name in names if rows[0][name]]
    assert set(answer.outputs["labels"]) == set(expected)
