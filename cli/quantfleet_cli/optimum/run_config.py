"""The run config of Optimum's benchmarks, `optimum.utils.runs.RunConfig`. Unset keys have its defaults."""

from copy import deepcopy

from quantfleet_api.spec.gate import Gate
from quantfleet_cli.optimum.ort_config import take_operators
from quantfleet_cli.optimum.settings import Imported, Settings, data_source, take_opset

# By Optimum's name: our task, and the roles of its primary and secondary columns.
_TASKS = {
    "text-classification": ("TextClassification", ("text", "textPair")),
    "token-classification": ("TokenClassification", ("tokens",)),
    "question-answering": ("QuestionAnswering", ("question", "context")),
    "image-classification": ("ImageClassification", ("image",)),
}
_GROUPS = {name.lower(): name for name in ("LayerNorm", "Gelu", "Residual", "Gather", "Softmax")}
_METHODS = {name.lower(): name for name in ("MinMax", "Entropy", "Percentile")}
_METRICS = {
    **{name: name for name in ("accuracy", "f1")},
    **dict.fromkeys(("seqeval", "squad", "squad_v2"), "f1"),
    "exact_match": "exactMatch",
    "matthews_correlation": "matthews",
    "pearsonr": "pearson",
    "spearmanr": "spearman",
}


def read(config: Settings, imported: Imported) -> None:
    config.ignore("hardware", "versions", "evaluation")  # The results of a run that has ended.
    config.usually(framework="onnxruntime", aware_training=False)
    config.section("task_args").ignore("is_regression")  # The model's head tells.
    task, roles = config.choice("task", _TASKS)
    imported.put("model.uri", config.get("model_name_or_path", str))
    imported.put("model.task", task)
    static = config.choice("quantization_approach", {"static": True, "dynamic": False})
    _data(config.section("dataset"), imported, roles)
    _recipe(config, imported, static=static)
    _gate(config, imported)

    framework = config.section("framework_args")
    framework.usually(optimization_level=0)
    take_opset(framework, imported)

    imported.put("report.batchSizes", config.get_or("batch_sizes", list[int], [4, 8]))
    lengths = config.get_or("input_lengths", list[int], [128])
    imported.put("report.inputLengths", None if task == "ImageClassification" else lengths)
    timing = config.section("time_benchmark_args")
    imported.put("report.durationSeconds", timing.get("duration", int))
    imported.put("report.warmupRuns", timing.get("warmup_runs", int))


def _data(dataset: Settings, imported: Imported, roles: tuple[str, ...]) -> None:
    keys = dataset.section("data_keys")
    pairs = zip(roles, ("primary", "secondary"), strict=False)
    columns = {role: name for role, key in pairs if (name := keys.get(key, str) or keys.get(role, str))}
    labels = dataset.get_or("ref_keys", list[str], [])
    if labels[1:]:
        dataset.drop("ref_keys", "the gate scores one column", labels[1:])
    splits = {key: dataset.get(key, str) for key in ("calibration_split", "eval_split")}
    if (source := data_source(dataset, "path", "name")) is None:
        return
    if columns := columns | ({"label": labels[0]} if labels else {}):
        source["columns"] = columns
    for section, (key, split) in zip(("calibration", "gate"), splits.items(), strict=True):
        imported.put(f"{section}.data", deepcopy(source))
        name, is_sliced, _ = (split or "").partition("[")
        if is_sliced:
            dataset.drop(key, f'rows are sampled from all of "{name}"')
        imported.put(f"{section}.data.split", name or None)


def _recipe(config: Settings, imported: Imported, *, static: bool) -> None:
    imported.put("quantization.approach", "Static" if static else "Dynamic")
    imported.put("quantization.perChannel", config.get_or("per_channel", bool, False))
    imported.put("quantization.reduceRange", False)
    take_operators(config, imported, static=static, default=["Add", "MatMul"])
    if not static:
        config.ignore("calibration", "node_exclusion")  # Optimum applies them only when it calibrates.
        return
    imported.put("quantization.activationType", "Int8")
    excluded = config.get_or("node_exclusion", list[str], list(_GROUPS))
    imported.put("quantization.excludeGroups", [_GROUPS[name] for name in excluded if name in _GROUPS])
    if unknown := [name for name in excluded if name not in _GROUPS]:
        config.drop("node_exclusion", "to keep single nodes in float, set quantization.excludeNodes", unknown)

    calibration = config.section("calibration")
    method = calibration.choice("method", _METHODS)
    averaging = calibration.get("calibration_moving_average", bool) and method == "MinMax"
    percentile = calibration.get_or("calibration_histogram_percentile", float, 99.999)
    if not averaging:
        calibration.ignore("calibration_moving_average_constant")
    imported.put("calibration.method", "MovingAverage" if averaging else method)
    imported.put("calibration.percentile", percentile if method == "Percentile" else None)
    imported.put("calibration.symmetric", False)
    imported.put("calibration.samples", calibration.get("num_calibration_samples", int))


def _gate(config: Settings, imported: Imported) -> None:
    metrics = [name.strip().lower() for name in config.get_or("metrics", list[str], [])]
    chosen = next((name for name in metrics if name in _METRICS), None)
    imported.put("gate.metric", chosen and _METRICS[chosen])
    imported.put("model.allowNoAnswer", "squad_v2" in metrics or None)
    if others := [name for name in metrics if name != chosen]:
        config.drop("metrics", "the gate decides by one metric, which gate.metric can name", others)
    most, fewest = config.get("max_eval_samples", int), Gate().min_samples
    if most is not None and most < fewest:
        config.drop("max_eval_samples", f"a verdict needs {fewest} rows, unless you lower gate.minSamples")
    else:
        imported.put("gate.maxSamples", most)
