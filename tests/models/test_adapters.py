"""A LoRA adapter is merged, and the answers are those of the model that peft trained."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from quantfleet_api.failures import Failure
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.models.files import fetch_model
from quantfleet_runtime.models.inspect import describe
from quantfleet_runtime.models.original import Original
from quantfleet_runtime.tasks.settings import TaskSettings
from tests.support.adapters import tuned
from tests.support.models import tiny_image_model, write_image_data, write_text_data
from tests.support.preparing import run_prepare
from tests.support.training import tiny_bert_config, tiny_tokenizer

TOKENS = dict(tiny_tokenizer()(["it was a wonderful film"], return_tensors="np"))
CLASSIFIER = transformers.AutoModelForSequenceClassification
VALUE = "base_model.model.bert.encoder.layer.0.attention.self.value"


@pytest.fixture
def base(tmp_path):
    """As encoders are published: with no classifier."""
    torch.manual_seed(0)
    config = tiny_bert_config(("LABEL_0", "LABEL_1"), num_hidden_layers=1, initializer_range=0.2)
    transformers.BertModel(config).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def adapter(base, tmp_path):
    tuned(CLASSIFIER.from_pretrained(base), tmp_path / "adapter", task_type="SEQ_CLS")
    return tmp_path / "adapter"


def edit(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(adapter, change):
    tensors = {name: t.clone() for name, t in load_file(adapter / "adapter_model.safetensors").items()}
    change(tensors)
    save_file(tensors, adapter / "adapter_model.safetensors")


def loaded(tmp_path, uri, **fields):
    """The model that would be exported, which the export is then checked against."""
    source = ModelSource.model_validate({"uri": str(uri), **fields}, context=LOCAL)
    files, _ = fetch_model(source, Access(tmp_path / "scratch", tmp_path, volumes=tmp_path))
    settings = describe(files, source)
    return settings, Original(files, source, settings).run


def assert_same(run, model, inputs=TOKENS):
    expected = model(**{name: torch.from_numpy(tensor) for name, tensor in inputs.items()})[0]
    np.testing.assert_allclose(next(iter(run(inputs).values())), expected, atol=2e-4)


def test_an_adapter_alone_is_built_on_its_base_which_is_pinned_and_keys_the_cache(tmp_path, base):
    model = tuned(CLASSIFIER.from_pretrained(base, num_labels=3), tmp_path / "adapter", task_type="SEQ_CLS")
    texts, keys = {"uri": write_text_data(tmp_path / "t.csv", 30), "ignoreLabels": True}, []

    def record(step, inputs, output, produce):
        keys.append(inputs["model"])
        if len(set(keys)) > 1:
            raise InterruptedError
        produce()

    prepared = run_prepare(tmp_path, tmp_path / "adapter", texts, cache=record)

    assert_same(OnnxEngine(prepared.model).run, model)
    assert TaskSettings.load(prepared.task_folder).labels == ["LABEL_0", "LABEL_1", "LABEL_2"]
    assert prepared.provenance().sources["model.base"].uri == str(base)
    transformers.BertModel(transformers.BertConfig.from_pretrained(base)).save_pretrained(base)
    with pytest.raises(InterruptedError):
        run_prepare(tmp_path, tmp_path / "adapter", texts, cache=record)


def test_an_image_adapter_beside_its_weights_is_merged_for_warboy(tmp_path):
    folder = tiny_image_model(tmp_path / "model")
    given = transformers.AutoModelForImageClassification.from_pretrained(folder)
    model = tuned(given, folder, target_modules=["convolution"], modules_to_save=["classifier"])

    prepared = run_prepare(tmp_path, folder, write_image_data(tmp_path / "photos", 30), target="Warboy")

    pixels = np.random.default_rng(0).random((1, 3, 32, 32), "f")
    assert_same(OnnxEngine(prepared.model).run, model, {"pixel_values": pixels})


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"query": 2}},
        {"use_dora": True},
        {"bias": "all", "target_modules": "all-linear"},
        {"init_lora_weights": "pissa"},
        {"target_modules": ["word_embeddings"], "modules_to_save": ["pooler"]},
    ],
    ids=str,
)
def test_the_variants_of_lora_give_pefts_answers(tmp_path, base, options):
    model = tuned(CLASSIFIER.from_pretrained(base), tmp_path / "adapter", task_type="SEQ_CLS", **options)

    assert_same(loaded(tmp_path, "adapter")[1], model)


@pytest.mark.parametrize(
    ("kind", "task_type", "task", "labels"),
    [
        ("SequenceClassification", "SEQ_CLS", "TextClassification", 1),
        ("TokenClassification", "TOKEN_CLS", "TokenClassification", 5),
        ("QuestionAnswering", "QUESTION_ANS", "QuestionAnswering", 2),
    ],
)
def test_the_adapters_head_replaces_that_of_the_weights_beside_it(
    tmp_path, base, kind, task_type, task, labels
):
    folder = shutil.copytree(base, tmp_path / "model")
    CLASSIFIER.from_pretrained(base, num_labels=4).save_pretrained(folder)
    given = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(base, num_labels=labels)
    model = tuned(given, folder, task_type=task_type)

    settings, run = loaded(tmp_path, folder)

    assert (settings.task, len(settings.labels)) == (task, labels if labels > 2 else 0)
    assert_same(run, model)


def test_new_tokens_and_class_names_beside_an_adapter_outrank_the_bases(tmp_path, base):
    given, tokenizer = CLASSIFIER.from_pretrained(base, id2label={0: "no", 1: "yes"}), tiny_tokenizer()
    tokenizer.add_tokens(["zebra"])
    given.resize_token_embeddings(len(tokenizer))
    model = tuned(given, tmp_path / "adapter", task_type="SEQ_CLS")
    given.config.save_pretrained(tmp_path / "adapter")

    settings, run = loaded(tmp_path, "adapter")

    assert settings.labels == ["no", "yes"]
    assert_same(run, model, dict(tokenizer(["a zebra"], return_tensors="np")))


def test_a_sentence_transformers_adapter_is_an_embedding(tmp_path, base):
    model = transformers.AutoModel.from_pretrained(base).eval()
    model.add_adapter(peft.LoraConfig(target_modules=["value"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter/modules.json").write_text('[{"path": "", "type": "models.Transformer"}]')

    settings, run = loaded(tmp_path, "adapter")

    assert settings.task == "Embedding"
    assert_same(run, model.requires_grad_(False))


@pytest.mark.parametrize(
    ("named", "place", "uri"),
    [
        ("acme/base", "hub/models--acme--base/snapshots/" + "c" * 40, "adapter"),
        ("../encoder", "pvc/claim/encoder", "pvc://claim/adapter"),
        ("encoder", "encoder", "adapter"),
    ],
)
def test_the_base_comes_from_the_hub_or_from_near_the_adapter(tmp_path, base, monkeypatch, named, place, uri):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = tmp_path / uri.replace("://", "/")
    model = tuned(CLASSIFIER.from_pretrained(base), folder, task_type="SEQ_CLS")
    edit(folder, base_model_name_or_path=named, revision="c" * 40)
    shutil.move(base, tmp_path / place)

    assert_same(loaded(tmp_path, uri)[1], model)


def test_a_base_out_of_reach_gets_a_fix_that_works(tmp_path, base, adapter):
    folder = shutil.copytree(adapter, tmp_path / "pvc/claim/adapter")

    with pytest.raises(Failure, match=r"not within reach.*copy the base model's files beside the adapter"):
        loaded(tmp_path, "pvc://claim/adapter")
    shutil.copytree(base, folder, dirs_exist_ok=True)
    assert loaded(tmp_path, "pvc://claim/adapter")[0].task == "TextClassification"


def test_a_pickled_adapter_is_read_only_with_consent(tmp_path, adapter):
    expected = loaded(tmp_path, adapter)[1](TOKENS)["logits"]
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()

    with pytest.raises(Failure, match=r"adapter_model\.bin.*model\.allowPickle"):
        loaded(tmp_path, adapter)
    np.testing.assert_array_equal(loaded(tmp_path, adapter, allowPickle=True)[1](TOKENS)["logits"], expected)


REFUSED = {
    "peft_type PROMPT_TUNING": lambda f: edit(f, peft_type="PROMPT_TUNING"),
    "alora_invocation_tokens": lambda f: edit(f, alora_invocation_tokens=[5]),
    "names no base model": lambda f: edit(f, base_model_name_or_path=None),
    "not within reach": lambda f: edit(f, base_model_name_or_path="/no/such/model"),
    "has no adapter_config.json": lambda f: (f / "adapter_config.json").unlink(),
    "not a whole safetensors file": lambda f: (f / "adapter_model.safetensors").write_text("cut short"),
    "for which the model has no place": lambda f: edit(f, target_modules=["query"]),
    "cannot be merged": lambda f: edit(f, r=7),
    "lacks some of its weights": lambda f: edit_tensors(f, lambda t: t.pop(f"{VALUE}.lora_A.weight")),
    "no weights for classifier.bias": lambda f: edit_tensors(
        f, lambda t: t.pop("base_model.model.classifier.bias")
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_an_adapter_that_cannot_be_merged_is_refused_with_the_reason(tmp_path, adapter, words):
    REFUSED[words](adapter)

    with pytest.raises(Failure, match=words):
        loaded(tmp_path, adapter)
