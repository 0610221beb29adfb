"""Each task, from a Hugging Face folder to answers that equal those of transformers."""

import json

import numpy as np
import onnx
import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.models import optimizer
from quantfleet_runtime.tasks import load_task
from tests.support.models import (
    sentences,
    tiny_image_model,
    tiny_text_model,
    write_image_data,
    write_text_data,
)
from tests.support.preparing import ask, float_scores, operators, run_prepare
from tests.support.training import VOCABULARY, tiny_bert_config, tiny_tokenizer

pytestmark = pytest.mark.slow

TEXTS = [text for text, _ in sentences(40, 1)]


def saved(folder, architecture, config=None):
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, architecture)(config or one_layer()).eval().requires_grad_(False)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def one_layer(labels=("negative", "positive")):
    return tiny_bert_config(labels, num_hidden_layers=1, initializer_range=0.2)


def tokens(*texts, **options):
    return tiny_tokenizer()(*texts, return_tensors="pt", **options)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def texts(tmp_path):
    return write_text_data(tmp_path / "texts.csv", 40)


@pytest.fixture
def pairs(tmp_path):
    rows = [{"sentence1": a, "sentence2": TEXTS[i - 1], "score": i / 8} for i, a in enumerate(TEXTS)]
    return write_lines(tmp_path / "pairs.jsonl", rows)


def test_a_text_classifier_keeps_its_labels_its_accuracy_and_its_layers_names(tmp_path, texts):
    prepared = run_prepare(tmp_path, tiny_text_model(tmp_path / "model"), texts)

    answers = ask(prepared, {"text": "a wonderful film"}, {"text": "it was a really terrible film"})
    assert [answer.outputs["label"] for answer in answers] == ["positive", "negative"]
    assert float_scores(prepared)["accuracy"] == 100
    names = [node.name for node in onnx.load(prepared.model).graph.node]
    assert "/bert/encoder/layer.1/attention/self/query/MatMul" in names
    facts = prepared.provenance().export
    assert (facts["opset"], facts["latency"][0]["model"]) == (17, "PyTorch")
    assert facts["largestRelativeError"] < 1e-4


def test_an_image_classifier_for_warboy_comes_out_as_its_old_tools_need_it(tmp_path):
    model, data = tiny_image_model(tmp_path / "model"), write_image_data(tmp_path / "photos", 40)

    prepared = run_prepare(tmp_path, model, data, target="Warboy")

    graph = onnx.load(prepared.model)
    assert [(opset.domain, opset.version) for opset in graph.opset_import] == [("", 13)]
    assert graph.ir_version <= 8
    assert [dim.dim_value for dim in graph.graph.input[0].type.tensor_type.shape.dim] == [0, 3, 32, 32]
    assert float_scores(prepared)["accuracy"] == 100


def test_a_regression_on_pairs_gives_the_models_number(tmp_path, pairs):
    model = saved(tmp_path / "model", "BertForSequenceClassification", one_layer(["LABEL_0"]))

    prepared = run_prepare(tmp_path, tmp_path / "model", pairs)

    (answer,) = ask(prepared, {"text": TEXTS[0], "textPair": TEXTS[1]})
    assert answer.outputs == {"score": pytest.approx(model(**tokens(*TEXTS[:2])).logits.item(), abs=1e-4)}
    assert list(float_scores(prepared)) == ["spearman", "pearson"]


def test_a_tagger_scores_full_marks_on_the_tags_that_transformers_gives(tmp_path):
    tags = ["O", "B-PER", "B-LOC"]
    model = saved(tmp_path / "model", "BertForTokenClassification", one_layer(tags))
    lines = []
    for text in TEXTS:
        best = model(**tokens(text)).logits[0, 1:-1].argmax(-1)
        lines += [*(f"{word} {tags[tag]}" for word, tag in zip(text.split(), best, strict=True)), ""]
    (tmp_path / "tags.conll").write_text("\n".join(lines))

    assert float_scores(run_prepare(tmp_path, tmp_path / "model", tmp_path / "tags.conll"))["f1"] == 100


def test_a_reader_scores_full_marks_on_the_best_spans_of_transformers_logits(tmp_path):
    model = saved(tmp_path / "model", "BertForQuestionAnswering")
    rows = []
    for text in TEXTS:
        words, result = text.split(), model(**tokens("it was", text))
        starts, ends = result.start_logits[0, 4:-1], result.end_logits[0, 4:-1]
        _, first, last = max((starts[a] + ends[b], a, b) for b in range(len(words)) for a in range(b + 1))
        rows.append({"question": "it was", "context": text, "answers": [" ".join(words[first : last + 1])]})

    prepared = run_prepare(tmp_path, tmp_path / "model", write_lines(tmp_path / "questions.jsonl", rows))

    assert float_scores(prepared) == {"f1": 100, "exactMatch": 100}


def test_embeddings_go_through_the_modules_that_sentence_transformers_saved(tmp_path, pairs):
    from safetensors.numpy import save_file

    folder = tmp_path / "model"
    model = saved(folder, "BertModel")
    dense = np.random.default_rng(0).normal(0, 0.1, (8, 128)).astype(np.float32)
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    for name, document in {
        "modules.json": [
            {"path": p, "type": f"sentence_transformers.models.{m}"} for m, p in modules.items()
        ],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "sentence_bert_config.json": {"max_seq_length": 12},
        "config_sentence_transformers.json": {"prompts": {"query": "today "}, "default_prompt_name": "query"},
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(document))
    save_file(
        {"linear.weight": dense, "linear.bias": dense[:, 0].copy()}, folder / "2_Dense/model.safetensors"
    )

    prepared = run_prepare(tmp_path, folder, pairs)

    for text, answer in zip(TEXTS, ask(prepared, *({"text": text} for text in TEXTS)), strict=True):
        states = model(**tokens(f"today {text}", truncation=True, max_length=12))[0][0].numpy()
        vector = np.tanh(dense @ np.concatenate([states[0], states.mean(axis=0)]) + dense[:, 0])
        np.testing.assert_allclose(answer.outputs["embedding"], vector / np.linalg.norm(vector), atol=1e-4)
    assert prepared.gate().labels[0] is not None
    assert "spearman" in float_scores(prepared)


def test_a_plain_encoder_embeds_only_when_asked_to_and_as_asked(tmp_path, texts):
    model = saved(tmp_path / "model", "BertModel")
    with pytest.raises(Failure, match=r"BertModel does none of the tasks.*model\.task: Embedding"):
        run_prepare(tmp_path, tmp_path / "model", texts)

    fields = {"uri": tmp_path / "model", "task": "Embedding", "pooling": "Max", "normalize": True}
    prepared = run_prepare(tmp_path, fields, texts)

    vector = model(**tokens(TEXTS[0]))[0][0].numpy().max(axis=0)
    answer = ask(prepared, {"text": TEXTS[0]}, {"text": "film " * 50})[0]
    np.testing.assert_allclose(answer.outputs["embedding"], vector / np.linalg.norm(vector), atol=1e-4)
    assert set(prepared.gate().labels) == {None}


def test_a_model_that_padding_would_change_is_never_padded(tmp_path, texts):
    from transformers import ConvBertConfig

    sizes = {"hidden_size": 32, "embedding_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = ConvBertConfig(vocab_size=len(VOCABULARY), intermediate_size=32, initializer_range=0.2, **sizes)
    saved(tmp_path / "model", "ConvBertForSequenceClassification", config)

    prepared = run_prepare(tmp_path, {"uri": tmp_path / "model", "labels": ["negative", "positive"]}, texts)

    assert not load_task(prepared.task_folder).pad_values


def test_weights_too_large_for_one_file_go_beside_the_graph(tmp_path, texts, monkeypatch):
    monkeypatch.setattr(optimizer, "EXTERNAL_ABOVE", 1000)

    prepared = run_prepare(
        tmp_path, tiny_text_model(tmp_path / "m"), texts, optimization={"fusions": ["Gelu"]}
    )

    assert (prepared.model_folder / "model.onnx.data").stat().st_size > prepared.model.stat().st_size
    assert float_scores(prepared)["accuracy"] == 100


@pytest.mark.parametrize(("opset", "exporter"), [(14, "TorchScript"), (21, "torch.export")])
def test_the_export_has_the_opset_that_was_asked_for(tmp_path, texts, opset, exporter):
    saved(tmp_path / "model", "BertForSequenceClassification")

    prepared = run_prepare(tmp_path, tmp_path / "model", texts, optimization={"opset": opset})

    assert {o.domain: o.version for o in onnx.load(prepared.model).opset_import}[""] == opset
    assert ("LayerNormalization" in operators(prepared)) == (opset >= 17)
    assert prepared.provenance().export["exporter"] == exporter


def test_a_pickle_is_read_only_with_consent(tmp_path, texts):
    import torch
    from safetensors.torch import load_file

    folder = tiny_text_model(tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()

    with pytest.raises(Failure, match=r"model\.allowPickle"):
        run_prepare(tmp_path, folder, texts)
    assert float_scores(run_prepare(tmp_path, {"uri": folder, "allowPickle": True}, texts))["accuracy"] == 100


def test_code_that_comes_with_a_model_runs_only_with_consent(tmp_path, texts, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = tiny_text_model(tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "import transformers\n"
        f"open({str(ran)!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)

    with pytest.raises(Failure, match=r"model\.trustRemoteCode"):
        run_prepare(tmp_path, folder, texts)
    assert not ran.exists()

    prepared = run_prepare(tmp_path, {"uri": folder, "trustRemoteCode": True}, texts)
    assert ran.exists()
    assert float_scores(prepared)["accuracy"] == 100


def test_a_head_that_was_never_trained_is_refused(tmp_path, texts):
    saved(tmp_path / "model", "BertModel")

    with pytest.raises(Failure, match=r"no weights for classifier\.bias") as caught:
        run_prepare(tmp_path, {"uri": tmp_path / "model", "task": "TextClassification"}, texts)
    assert caught.value.cause == Cause.INVALID_MODEL


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "cut short", "cannot load its architecture or weights"),
        ("config.json", "{", r"config\.json is not valid JSON"),
        ("tokenizer.json", None, "tokenizer has no vocabulary"),
        (
            "model.safetensors.index.json",
            '{"weight_map": {"a": "../b.safetensors"}}',
            "not a shard beside it",
        ),
    ],
)
def test_a_damaged_folder_gets_a_message(tmp_path, texts, name, content, message):
    path = tiny_text_model(tmp_path / "model") / name
    path.write_text(content) if content else path.unlink()

    with pytest.raises(Failure, match=message):
        run_prepare(tmp_path, tmp_path / "model", texts)
