"""Tiny real models, their data, and prepared folders. Each is made once and then copied from a cache.

The text model tells TEXT_LABELS apart ("a wonderful film", "a terrible film"); the image model takes
3 x 32 x 32 and tells IMAGE_LABELS apart. Both score about 100% on the data written here.
"""

import csv
import fcntl
import hashlib
import io
import json
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import quantfleet_runtime
from quantfleet_runtime.core.prepared import Prepared, Provenance, SourcePin
from quantfleet_runtime.core.samples import Sample, write_samples
from tests.support import training
from tests.support.training import IMAGE_LABELS, TEXT_LABELS, pictures, sentences

__all__ = ["IMAGE_LABELS", "TEXT_LABELS", "pictures", "sentences"]

_CACHE = Path(tempfile.gettempdir()) / f"quantfleet-test-models-{os.getuid()}"
_RUNTIME = Path(quantfleet_runtime.__file__).parent
_ROWS = {"calibration": 64, "tuning": 128, "gate": 256}


def tiny_text_model(folder: Path) -> Path:
    """A BERT in a Hugging Face folder."""
    return _copy(_trained("text"), folder)


def tiny_image_model(folder: Path) -> Path:
    """A ResNet in a Hugging Face folder."""
    return _copy(_trained("image"), folder)


def tiny_text_onnx(folder: Path) -> Path:
    """The same BERT as model.onnx, beside its tokenizer and labels. Building it imports no torch."""
    return _as_onnx("text", "CPU", folder)


def worse_text_onnx(folder: Path) -> Path:
    """A second version that mixes up "terrible" with "wonderful" and "bad" with "good"."""
    file = tiny_text_onnx(folder) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    for one, other in (("terrible", "wonderful"), ("bad", "good")):
        ids[one], ids[other] = ids[other], ids[one]
    file.write_text(json.dumps(tokenizer))
    return folder


def slow_text_onnx(folder: Path) -> Path:
    """The same answers as `tiny_text_onnx`, many times slower for a long text."""
    file = tiny_text_onnx(folder) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    steps = [*[{"type": "NFC"}] * 200, *filter(None, [tokenizer["normalizer"]])]
    file.write_text(json.dumps(tokenizer | {"normalizer": {"type": "Sequence", "normalizers": steps}}))
    return folder


def tiny_image_onnx(folder: Path) -> Path:
    """The same ResNet as model.onnx (opset 13), beside its preprocessing and labels."""
    return _as_onnx("image", "Warboy", folder)


def write_text_data(path: Path, rows: int = 400, seed: int = 0) -> Path:
    """A table with the columns text and label; tab-separated if `path` ends in .tsv."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as stream:
        writer = csv.writer(stream, delimiter="\t" if path.suffix == ".tsv" else ",", lineterminator="\n")
        writer.writerows(
            [("text", "label"), *((text, TEXT_LABELS[label]) for text, label in sentences(rows, seed))]
        )
    return path


def write_image_data(folder: Path, rows: int = 400, seed: int = 0) -> Path:
    """PNG files in a folder per class."""
    for index, (picture, label) in enumerate(pictures(rows, seed)):
        (folder / IMAGE_LABELS[label]).mkdir(parents=True, exist_ok=True)
        picture.save(folder / IMAGE_LABELS[label] / f"{index}.png")
    return folder


def samples(kind: str, rows: int, seed: int = 0) -> list[Sample]:
    if kind == "text":
        made = [({"text": text}, label) for text, label in sentences(rows, seed)]
    else:
        made = [({"image": _png(picture)}, label) for picture, label in pictures(rows, seed)]
    return [Sample(inputs, label, f"row {index + 1}") for index, (inputs, label) in enumerate(made)]


def prepared(kind: str, folder: Path, target: str = "CPU") -> Prepared:
    """For "text" or "image": the real export, with 64 calibration, 128 tuning and 256 gate rows."""
    result = Prepared(folder)
    _copy(_exported(kind, target), result.model_folder)
    for seed, (purpose, rows) in enumerate(_ROWS.items()):
        write_samples(result.samples_file(purpose), samples(kind, rows, seed))
    pins = {
        field: SourcePin(uri=path.name, content=f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}")
        for field, path in (("model", result.model), ("calibration.data", result.samples_file("calibration")))
    }
    result.provenance_file.write_text(Provenance(sources=pins).as_json())
    return result


def _png(picture):
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def _as_onnx(kind, target, folder):
    shutil.copytree(
        _trained(kind), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    shutil.copyfile(_exported(kind, target) / "model.onnx", folder / "model.onnx")
    return folder


def _trained(kind):
    train = training.train_text_model if kind == "text" else training.train_image_model
    return _cached(kind, [], train)


def _exported(kind, target):
    source = _trained(kind)

    def export(folder):
        from quantfleet_api.schema import LOCAL
        from quantfleet_api.spec.model import ModelSource, Optimization
        from quantfleet_runtime.models.export import Exporter
        from quantfleet_runtime.models.files import ModelFiles
        from quantfleet_runtime.models.inspect import describe

        files, spec = ModelFiles(source), ModelSource.model_validate({"uri": str(source)}, context=LOCAL)
        with tempfile.TemporaryDirectory() as scratch:
            opset = 13 if target == "Warboy" else None
            exporter = Exporter(files, spec, describe(files, spec), Optimization(), opset, Path(scratch))
            exporter.export(samples(kind, 8), folder)

    code = [*sorted((_RUNTIME / "models").glob("*.py")), _RUNTIME / "tasks" / "settings.py"]
    return _cached(f"{kind}-{target}", code, export)


def _cached(name, code, make):
    hasher = hashlib.sha256(repr([metadata.version(tool) for tool in ("torch", "transformers")]).encode())
    for file in (Path(training.__file__), *code):
        hasher.update(file.read_bytes())
    entry = _CACHE / f"{name}-{hasher.hexdigest()[:16]}"
    _CACHE.mkdir(exist_ok=True)
    with entry.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
                make(Path(scratch) / "entry")
                (Path(scratch) / "entry").rename(entry)
    return entry


def _copy(source, folder):
    # copyfile gives the usual permissions, so that a pod's user can read what safetensors saved as 0600.
    shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return folder
