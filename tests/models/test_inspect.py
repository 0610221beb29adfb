"""Naming a model's task and labels from its configuration alone."""

import json
import sys

import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.models.files import fetch_model
from quantfleet_runtime.models.inspect import describe
from tests.support.models import write_image_data
from tests.support.preparing import run_prepare

TIMM = {
    "architecture": "resnet18",
    "num_classes": 3,
    "pretrained_cfg": {},
    "label_names": ["disc", "rows", "columns"],
}
TWELVE = [f"class {index}" for index in range(12)]


def folder_with(tmp_path, config):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "model/model.safetensors").write_text("never read")
    return tmp_path / "model"


def inspected(tmp_path, config, **fields):
    document = {"uri": str(folder_with(tmp_path, config)), **fields}
    source = ModelSource.model_validate(document, context={"local": True})
    return describe(fetch_model(source, Access(tmp_path / "s", tmp_path))[0], source)


def bert(head, **more):
    return {"model_type": "bert", "architectures": [f"Bert{head}"], **more}


@pytest.mark.parametrize(
    ("config", "task", "labels"),
    [
        (bert("ForSequenceClassification"), "TextClassification", ["LABEL_0", "LABEL_1"]),
        (bert("ForSequenceClassification", id2label={"0": "LABEL_0"}), "TextClassification", []),
        (
            bert("ForTokenClassification", id2label=dict(sorted((str(i), n) for i, n in enumerate(TWELVE)))),
            "TokenClassification",
            TWELVE,
        ),
        (bert("ForQuestionAnswering"), "QuestionAnswering", []),
        (
            {"architectures": ["DeiTForImageClassificationWithTeacher"], "num_labels": 3},
            "ImageClassification",
            ["0", "1", "2"],
        ),
        (TIMM, "ImageClassification", TIMM["label_names"]),
    ],
)
def test_the_task_and_labels_come_from_the_configuration(tmp_path, config, task, labels):
    found = inspected(tmp_path, config)

    assert (found.task, found.labels) == (task, labels)


def test_a_multi_label_model_scores_each_label_alone(tmp_path):
    config = bert("ForSequenceClassification", problem_type="multi_label_classification")

    found = inspected(tmp_path, config)

    assert (found.activation, found.multi_label) == ("Sigmoid", True)


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        (bert("ForMaskedLM"), {}, "does none of the tasks"),
        (bert("ForQuestionAnswering"), {"task": "TextClassification"}, "trained for QuestionAnswering"),
        (bert("ForQuestionAnswering"), {"pooling": "CLS"}, r"model\.pooling does not apply"),
        (bert("ForSequenceClassification"), {"labels": ["a", "b", "c"]}, "3 names for the model's 2 scores"),
        (bert("ForSequenceClassification", id2label={"1": "a", "2": "b"}), {}, "number the classes from 0"),
        (bert("ForSequenceClassification", id2label=2), {}, r"config\.json"),
        ({"architectures": 7}, {}, r"config\.json"),
    ],
)
def test_a_model_that_does_not_fit_the_manifest_gets_the_reason(tmp_path, config, fields, message):
    with pytest.raises(Failure, match=message):
        inspected(tmp_path, config, **fields)


def test_a_timm_model_without_timm_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)

    with pytest.raises(Failure, match="install timm and the torchvision") as caught:
        run_prepare(tmp_path, folder_with(tmp_path, TIMM), write_image_data(tmp_path / "photos", 20))
    assert caught.value.cause == Cause.TOOL_MISSING
