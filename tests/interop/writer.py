"""Runs in .venv-interop, where the real tools write the files that users bring: writer.py FOLDER SERVER.

FOLDER holds a tiny BERT in bert/, its export in onnx/, and its rows in train.csv and validation.csv.
"""

import dataclasses
import json
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import datasets
import mlflow
import numpy as np
import onnx
import pandas as pd
import requests
import skl2onnx
import transformers
from optimum.onnxruntime import AutoOptimizationConfig, AutoQuantizationConfig, ORTConfig, ORTQuantizer
from sentence_transformers import SentenceTransformer
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn.compose import ColumnTransformer
from sklearn.datasets import make_classification, make_regression
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

FOLDER, SERVER = Path(sys.argv[1]), sys.argv[2]


def data_sets():
    splits = {}
    for split in ("train", "validation"):
        frame = pd.read_csv(FOLDER / f"{split}.csv").rename(columns={"text": "words", "label": "gold"})
        classes = datasets.ClassLabel(names=sorted(set(frame.gold), reverse=True))
        features = datasets.Features(words=datasets.Value("string"), gold=classes)
        splits[split] = datasets.Dataset.from_dict(frame.to_dict("list"), features)
    datasets.DatasetDict(splits).save_to_disk(FOLDER / "reviews", num_shards={"train": 2, "validation": 1})
    datasets.load_from_disk(FOLDER / "reviews")["validation"].map(
        lambda row: {"words": "leaves a cache file"}
    )


def optimum():
    ORTQuantizer.from_pretrained(FOLDER / "onnx").quantize(
        AutoQuantizationConfig.avx2(is_static=False), FOLDER / "dynamic"
    )
    ORTConfig(quantization=AutoQuantizationConfig.arm64(is_static=True)).save_pretrained(FOLDER / "static")
    ORTConfig(optimization=AutoOptimizationConfig.O3()).save_pretrained(FOLDER / "O3")
    # From Python 3.11 on, its classes import only if they can be hashed.
    with mock.patch("pydantic.dataclasses.dataclass", partial(dataclasses.dataclass, unsafe_hash=True)):
        from optimum.utils.runs import RunConfig
    run = RunConfig(
        metrics=["accuracy"],
        model_name_or_path=str(FOLDER / "onnx"),
        task="text-classification",
        task_args={"is_regression": False},
        quantization_approach="static",
        calibration={"method": "percentile", "num_calibration_samples": 40},
        dataset={
            "path": str(FOLDER / "reviews"),
            "calibration_split": "train",
            "eval_split": "validation",
            "data_keys": {"primary": "words", "secondary": None},
            "ref_keys": ["gold"],
        },
        framework="onnxruntime",
        framework_args={},
        batch_sizes=[2],
        input_lengths=[8],
        time_benchmark_args={"duration": 1, "warmup_runs": 2},
    )
    (FOLDER / "run.json").write_text(json.dumps(dataclasses.asdict(run)))


def estimators():
    x, y = make_classification(900, 8, n_informative=6, n_classes=3, class_sep=2, random_state=0)
    x, names = x.astype(np.float32), np.array(["setosa", "versicolor", "virginica"])[y]
    numbers = pd.DataFrame(x, columns=[f"size {i}" for i in range(8)])
    mixed = pd.DataFrame({"city": np.where(y == 0, "Bern", "Köln"), "age": 20 + 9 * y + np.arange(900) % 11})
    mixed["income"] = x[:, 0]
    columns = [("city", StringTensorType([None, 1])), ("age", Int64TensorType([None, 1]))]
    columns.append(("income", FloatTensorType([None, 1])))
    encoder = ColumnTransformer([("a", OneHotEncoder(), ["city"]), ("b", StandardScaler(), ["income"])])
    encoder.transformers.append(("c", StandardScaler(), ["age"]))
    measures, amounts = make_regression(900, 8, noise=20, random_state=0)
    cases = {
        "logistic": (make_pipeline(StandardScaler(), LogisticRegression()), numbers, names, {}),
        "forest": (RandomForestClassifier(10, random_state=0), numbers, np.array([-1, 1, 2])[y], {}),
        "perceptron": (MLPClassifier((64,), max_iter=60, random_state=0), numbers, y + 1, {}),
        "unzipped": (MLPClassifier((8,), max_iter=60, random_state=0), numbers, names, {"zipmap": False}),
        "machine": (SVC(), numbers, np.where(y == 0, 1, -1), {}),
        "columns": (make_pipeline(encoder, LogisticRegression()), mixed, names, {}),
        "ridge": (Ridge(), pd.DataFrame(measures.astype(np.float32), columns=numbers.columns), amounts, {}),
    }
    scores = {}
    for name, (model, frame, target, options) in cases.items():
        given = frame if frame is mixed else frame.to_numpy()
        model.fit(given[:500], target[:500])
        types = columns if frame is mixed else [("X", FloatTensorType([None, 8]))]
        graph = skl2onnx.convert_sklearn(model, initial_types=types, options=options or None)
        (folder := FOLDER / name).mkdir()
        onnx.save(graph, folder / "model.onnx")
        frame.assign(target=target)[:500].to_csv(folder / "train.csv")
        frame.assign(target=target)[500:].to_parquet(folder / "test.parquet")
        scores[name] = 100 * model.score(given[500:], target[500:])
    (FOLDER / "scores.json").write_text(json.dumps(scores))
    return cases["logistic"][0]


def flavours(estimator):
    saved, plain = FOLDER / "mlflow", {"pip_requirements": []}
    bert = transformers.AutoModelForSequenceClassification.from_pretrained(FOLDER / "bert")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(FOLDER / "bert", extra_special_tokens={})
    pipeline = transformers.pipeline("text-classification", bert, tokenizer=tokenizer)
    mlflow.transformers.save_model(pipeline, saved / "transformers", **plain)
    bert.bert.save_pretrained(FOLDER / "encoder")
    tokenizer.save_pretrained(FOLDER / "encoder")
    encoder = SentenceTransformer(str(FOLDER / "encoder"))
    mlflow.sentence_transformers.save_model(encoder, saved / "sentences", **plain)
    (FOLDER / "vector.json").write_text(json.dumps(encoder.encode("a wonderful film").tolist()))
    mlflow.sklearn.save_model(estimator, saved / "pickled", serialization_format="cloudpickle", **plain)

    while not _answers(f"{SERVER}/health"):
        time.sleep(0.2)
    mlflow.set_tracking_uri(SERVER)
    with mlflow.start_run() as run:
        for name in ("logistic", "forest"):
            graph = onnx.load(FOLDER / name / "model.onnx")
            mlflow.onnx.log_model(graph, name=name, registered_model_name="flowers", **plain)
        mlflow.log_artifacts(saved / "transformers", "model")
    client = mlflow.MlflowClient()
    client.set_registered_model_alias("flowers", "champion", "1")
    client.create_registered_model("reviews")
    client.create_model_version("reviews", f"{run.info.artifact_uri}/model", run.info.run_id)
    client.set_registered_model_alias("reviews", "champion", "1")


def _answers(url):
    try:
        return requests.get(url, timeout=10).ok
    except requests.RequestException:
        return False


data_sets()
optimum()
flavours(estimators())
