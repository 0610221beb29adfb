"""`quantfleet init --from`, on configs that are written out here. tests/interop has Optimum's own."""

import json

import numpy as np
import onnx
import pytest
import yaml

from quantfleet_api.failures import Failure
from quantfleet_cli.main import main
from quantfleet_cli.optimum import read_config
from tests.support.small_builds import graph, node

FURIOSA = {
    "calibration": {
        "dataset_config_name": "default",
        "dataset_name": "beans",
        "dataset_num_samples": 50,
        "dataset_split": "train",
        "method": "PERCENTILE_SYM",
        "percentage": 99.9,
    },
    "optimum_version": "2.1.0",
    "output_attentions": False,
    "quantization": {"normalized_pixel_outputs": None, "with_quantize": False},
}
RUN = {
    "model_name_or_path": "distilbert/distilbert-base-cased-distilled-squad",
    "task": "question-answering",
    "quantization_approach": "dynamic",
    "metrics": ["squad_v2", "rouge"],
    "max_eval_samples": 100,
    "dataset": {
        "path": "rajpurkar/squad_v2",
        "eval_split": "validation[:10%]",
        "data_keys": {"question": "q", "context": "c"},
        "ref_keys": ["answers"],
    },
    "aware_training": True,
    "typo": 1,
}


@pytest.fixture
def saved(tmp_path):
    def save(config, name="config.json"):
        (tmp_path / name).write_text(config if isinstance(config, str) else json.dumps(config))
        return tmp_path / name

    return save


def test_furiosas_config_becomes_a_warboy_manifest(saved):
    imported = read_config(saved(FURIOSA, "furiosa_config.json").parent)
    assert imported.notes == []
    assert imported.spec == {
        "target": "Warboy",
        "warboy": {"uint8Input": True},
        "calibration": {
            "data": {"uri": "hf://datasets/beans", "split": "train"},
            "samples": 50,
            "method": "Percentile",
            "symmetric": True,
            "percentile": 99.9,
        },
    }


def test_pixel_outputs_get_their_names_from_the_model(saved, tmp_path, capsys):
    shape = ["batch", 1, 2, 2]
    nodes = [node("Conv", ["x", "w"], ["depth"]), node("Sigmoid", ["x"], ["picture"])]
    model = graph(nodes, {"x": shape}, {"depth": shape, "picture": shape}, {"w": np.ones((1, 1, 1, 1))})
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).random((300, 1, 2, 2)))
    config = saved(FURIOSA | {"quantization": {"normalized_pixel_outputs": [1], "with_quantize": True}})
    arguments = [tmp_path / "model.onnx", "--from", config, "--data", tmp_path / "rows.npz"]
    assert main(["init", *map(str, arguments)]) == 0
    spec = yaml.safe_load(capsys.readouterr().out)["spec"]
    assert (spec["warboy"], spec["calibration"]["samples"]) == ({"pixelOutputs": ["picture"]}, 50)

    assert main(["init", *map(str, arguments), "--target", "CPU"]) == 0
    printed = capsys.readouterr()
    assert "warboy" not in yaml.safe_load(printed.out)["spec"]
    assert "not carried over: the options of warboy" in printed.err


def test_everything_that_is_not_carried_over_is_named(saved):
    imported = read_config(saved(yaml.safe_dump(RUN), "run.yaml"))
    assert imported.spec["gate"] == {
        "data": {
            "uri": "hf://datasets/rajpurkar/squad_v2",
            "columns": {"question": "q", "context": "c", "label": "answers"},
            "split": "validation",
        },
        "metric": "f1",
    }
    assert imported.spec["model"]["allowNoAnswer"]
    assert imported.spec["quantization"]["operatorTypes"] == ["MatMul", "Gemm"]
    assert sorted(note.removeprefix("not carried over: ").partition(";")[0] for note in imported.notes) == [
        "aware_training (True)",
        "dataset.eval_split (validation[:10%])",
        "max_eval_samples (100)",
        "metrics (['rouge'])",
        "operators_to_quantize (['Add'])",
        "typo (1)",
    ]


def test_the_enums_of_older_releases_are_read(saved):
    quantization = {"is_static": True, "format": "QuantFormat.QOperator", "weights_dtype": "QuantType.QUInt8"}
    options = read_config(saved({"optimization": {}, "quantization": quantization})).spec["quantization"]
    assert (options["format"], options["weightType"]) == ("QOperator", "UInt8")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "is not valid JSON or YAML"),
        ([], "is neither Optimum's run config"),
        ({"architectures": ["BertModel"]}, "is neither Optimum's run config"),
        (
            RUN | {"task": "summarization"},
            "task in config.json is summarization; it must be one of text-class",
        ),
        (RUN | {"batch_sizes": "large"}, "batch_sizes in config.json is large; input should be a valid list"),
        (RUN | {"quantization_approach": "static"}, "calibration.method in config.json is missing"),
    ],
)
def test_a_config_that_cannot_be_read_names_the_key(saved, config, message):
    with pytest.raises(Failure) as caught:
        read_config(saved(config))
    assert message in caught.value.message


def test_init_says_what_a_config_does_not_name(saved, capsys):
    config = saved(FURIOSA | {"calibration": FURIOSA["calibration"] | {"dataset_name": "imagefolder"}})
    assert main(["init", "--from", str(config)]) != 0
    assert "needs the float model and --data" in capsys.readouterr().err
