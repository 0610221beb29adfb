"""Tells the layouts of a detector's data apart. Tables and bare pictures are read as for any other task."""

from quantfleet_runtime.data import coco, yolo
from quantfleet_runtime.data.surroundings import Surroundings
from quantfleet_runtime.data.table import Reading, Table, listed
from quantfleet_runtime.sources.fetching import Files

_WANTED = {
    "COCO": "JSON file with images, annotations and categories",
    "YOLO": "data.yaml, and no labels/ beside images/",
}


def find(reading: Reading, files: Files) -> tuple[Table, list[str]] | None:
    """The table of a detector's annotated pictures, and their names."""
    source = reading.source
    if not isinstance(files, Surroundings):
        if source.box_format:
            raise reading.invalid("boxFormat is for a detector; remove it, or set model.task")
        return None
    if not source.format and source.columns.as_written():
        return None
    if source.format in (None, "YOLO") and (folders := yolo.read(reading, files)):
        if source.box_format not in (None, "CXCYWH"):
            raise reading.invalid("YOLO's boxes are always CXCYWH; remove boxFormat")
        return folders
    if source.format in (None, "COCO") and (document := coco.read(reading, files)):
        return document
    if source.format in _WANTED:
        raise reading.invalid(
            f"{reading.request.uri} has no {_WANTED[source.format]} (it has: {listed(files.sizes, 5)}); "
            "check uri, or remove format"
        )
    if reading.wants_labels and (others := [name for name in files.sizes if name.lower().endswith(".xml")]):
        reading.warn(f"{listed(others, 3)} is not read; if it holds boxes, convert it to COCO or YOLO")
    return None
