"""furiosa_config.json, which optimum-furiosa's `FuriosaAIQuantizer` saves beside its result."""

from quantfleet_cli.optimum.settings import Imported, Settings, data_source, take_opset

_NAMES = {"MIN_MAX": "MinMax", "ENTROPY": "Entropy", "PERCENTILE": "Percentile", "MSE": "MSE", "SQNR": "SQNR"}
_METHODS = {
    f"{theirs}_{kind}": (ours, kind == "SYM") for theirs, ours in _NAMES.items() for kind in ("ASYM", "SYM")
}


def read(config: Settings, imported: Imported) -> None:
    imported.put("target", "Warboy")
    take_opset(config, imported)
    quantization = config.section("quantization")
    # Without a Quantize operator at its start, the compiled model takes bytes.
    imported.put("warboy.uint8Input", quantization.get("with_quantize", bool) is False or None)
    imported.pixel_outputs = quantization.get_or("normalized_pixel_outputs", list[int], [])
    if calibration := config.section("calibration"):
        _calibration(calibration, imported)


def _calibration(config: Settings, imported: Imported) -> None:
    split = config.get("dataset_split", str)
    if source := data_source(config, "dataset_name", "dataset_config_name"):
        imported.put("calibration.data", source)
        # It saves str(dataset.split).
        imported.put("calibration.data.split", split.partition("[")[0] if split and split != "None" else None)
    method, symmetric = config.choice("method", _METHODS)
    percentile = config.get("percentage", float)
    imported.put("calibration.samples", config.get("dataset_num_samples", int))
    imported.put("calibration.method", method)
    imported.put("calibration.symmetric", symmetric)
    imported.put("calibration.percentile", percentile if method == "Percentile" else None)
