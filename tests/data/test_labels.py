import io
import json

import pyarrow
import pyarrow.parquet
import pytest

STARS = ["1", "2", "3", "4", "5"]
IMAGENET = [
    "tench, Tinca tinca",
    "great white shark, white shark",
    "crane",
    "crane",
    "Cardigan, corgi",
    "cardigan",
]


def labelled(labels):
    return "text,label\n" + "".join(f'some text,"{label}"\n' for label in labels)


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["1", "0", "1.0", "0,0", " 01 "], {}, [1, 0, 1, 0, 1]),
        (["positive", "Negative", "POSITIVE "], {}, [1, 0, 1]),
        (["LABEL_1", "label_0"], {}, [1, 0]),
        (["\uff11", "cafe\u0301"], {"classes": ["Café", "tea"]}, [1, 0]),
        (["True", "FALSE"], {}, [1, 0]),
        (["-1", "", "-1.0", "NA", "1"], {}, [None, None, None, None, 1]),
        (["NA", "EU"], {"classes": ["EU", "NA"]}, [1, 0]),
        (["good", "Bad", "meh"], {"labelMap": {"good": "positive", "bad": 0, "meh": -1}}, [1, 0, None]),
        (["0", "1.0"], {"labelMap": {0: 1, 1: 0}}, [1, 0]),
        (["-1", "1"] * 10, {"labelMap": {"-1": "negative"}}, [0, 1] * 10),
        (["-1", "0", "1"], {"classes": ["-1", "0", "1"], "labelMap": {"0": "0", "1": "1"}}, [0, 1, 2]),
        (["-1", "0", "1"], {"classes": ["-1", "0", "1"]}, [0, 1, 2]),
        (["1", "2"], {"firstClassIndex": 1}, [0, 1]),
        (["1", "5"], {"classes": STARS}, [0, 4]),
        (["0", "4"], {"classes": STARS}, [0, 4]),
        (["1", "2"], {"classes": STARS, "firstClassIndex": 0}, [1, 2]),
        (["2", "0"], {"classes": ["0", "1", "2"]}, [2, 0]),
        (["tench", "Tinca Tinca", "great_white_shark", IMAGENET[1]], {"classes": IMAGENET}, [0, 0, 1, 1]),
        (["cardigan", "corgi"], {"classes": IMAGENET}, [5, 4]),
        (["nonsense", "7"], {"ignoreLabels": True}, [None, None]),
    ],
)
def test_labels_become_the_models_indices(read, labels, options, expected):
    assert read.labels(labelled(labels), **options) == expected


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["1", "neutral"], {}, 'line 3: "neutral" is none of the model\'s classes (NEGATIVE, POSITIVE)'),
        (["1", "2"], {}, "if the labels count from 1, set firstClassIndex: 1"),
        (["0", "4"], {}, "line 3: the label 4 is not an index"),
        (["0"], {"firstClassIndex": 1}, "the label 0 is not an index"),
        (["0.5"], {}, '"0.5" is none of'),
        (["1", "2"], {"classes": STARS}, 'could be the class named "1" or the class at index 1'),
        (["crane"], {"classes": IMAGENET}, "could be class 2 or 3"),
        (["-1", "1"] * 10, {}, "suggest that it is a class"),
        (["good"], {"labelMap": {"good": "great"}}, 'labelMap sends "good" to "great"'),
        (["positive"], {"classes": ["LABEL_0", "LABEL_1"]}, "map it in labelMap"),
    ],
)
def test_labels_that_could_be_misread_stop_the_build(read, labels, options, message):
    refusal = read.refusal(labelled(labels), **options)
    assert refusal.startswith("LabelsMismatched")
    assert message in refusal


def test_a_label_outside_the_sample_still_decides_how_all_are_read(read):
    assert "firstClassIndex" in read.refusal(labelled(["1"] * 500 + ["2"]), count=1)


def test_json_booleans_and_nulls_are_labels(read):
    rows = [{"text": "a", "label": label} for label in (True, False, None, 1.0, float("nan"))]
    assert read.labels(json.dumps([*rows, {"text": "b"}]), "a.json") == [1, 0, None, 1, None, None]


def hub_parquet(columns, features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    saved = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), saved)
    return saved.getvalue()


def test_a_data_sets_own_class_names_outrank_its_indices(read):
    names = {"_type": "ClassLabel", "names": ["entailment", "neutral", "contradiction"]}
    content = hub_parquet({"text": list("abcd"), "label": [0, 1, 2, -1]}, {"label": names})
    reversed_model = ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]
    assert read.labels(content, "a.parquet", classes=reversed_model) == [2, 1, 0, None]
    assert read.labels(content, "a.parquet", classes=["LABEL_0", "LABEL_1", "LABEL_2"]) == [0, 1, 2, None]
    assert "set labelMap" in read.refusal(content, "a.parquet", classes=["other", "neutral", "entailment"])
    assert "by index" in read.dataset(content, "a.parquet", classes="xyz").warnings[0]


def test_a_data_sets_own_tag_names_outrank_its_indices(read):
    tags = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["O", "B-PER", "I-PER"]}}
    columns = {"tokens": [["Ada", "King", "wrote"]], "pos_tags": [[9, 9, 9]], "ner_tags": [[1, 2, 0]]}
    content = hub_parquet(columns, {"ner_tags": tags})
    assert read.labels(content, "a.parquet", task="entities") == [["B-PER", "I-PER", "O"]]


def test_a_score_of_minus_one_is_a_score_unless_all_are(read):
    assert read.labels(labelled([-1, 0.5, "NA", "1.234,5"]), task="similarity") == [-1, 0.5, None, 1234.5]
    assert read.labels(labelled([-1, -1]), task="similarity") == [None, None]
