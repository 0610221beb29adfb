"""A detector's pictures and labels lie around what `uri` names, and only the sampled ones are fetched."""

import io
import json

import pytest
from PIL import Image

from quantfleet_api.failures import Failure
from quantfleet_api.spec.data import DataSource
from quantfleet_runtime.core.samples import DataNeeds
from quantfleet_runtime.data import read_dataset

PHOTOS = range(40)
DOG = [{"index": 1, "box": [0.25, 0.25, 0.75, 0.75], "crowd": False}]


def pets():
    files = {
        "data.yaml": b"val: val.txt\nnames: [dog]",
        "val.txt": "\n".join(f"./images/val/{n}.png" for n in PHOTOS).encode(),
        "annotations/instances_val.json": json.dumps(
            {
                "images": [{"id": n, "file_name": f"{n}.png"} for n in PHOTOS],
                "annotations": [{"image_id": n, "category_id": 5, "bbox": [2, 2, 4, 4]} for n in PHOTOS[::2]],
                "categories": [{"id": 5, "name": "dog"}],
            }
        ).encode(),
    }
    for n in PHOTOS:
        Image.new("L", (8, 8), n).save(picture := io.BytesIO(), "PNG")
        files[f"images/val/{n}.png"] = picture.getvalue()
    return files | {f"labels/val/{n}.txt": b"0 0.5 0.5 0.5 0.5" for n in PHOTOS[::2]}


def read(user, uri, count=6):
    needs = DataNeeds(("image",), label="objects", classes=("cat", "dog"))
    data = read_dataset(
        DataSource(uri=uri), "gate.data", needs, user.access, count=count, seed=0, distinct=True
    )
    return {
        int(sample.origin.rpartition("/")[2].removesuffix(".png")): sample.label for sample in data.samples
    }


@pytest.mark.parametrize("name", ["data.yaml", "annotations/instances_val.json"])
def test_a_web_server_gives_the_same_sample_as_a_volume_and_little_else(job, serve, name):
    server = serve({f"/sets/pets/{file}": content for file, content in pets().items()})
    job.write("pvc/pets", pets())
    labels = read(job, f"{server.url}/sets/pets/{name}")
    assert labels == {n: [] if n % 2 else DOG for n in read(job, "pvc://pets/images/val")}
    fetched = [seen.path for seen in server.seen if seen.path in server.files]
    assert len(labels) == 6 < len(fetched) < 20


def test_nothing_is_looked_for_outside_the_volume(job):
    job.write("pvc", {"labels/0.txt": "0 0.5 0.5 0.5 0.5", "images/0.png": pets()["images/val/0.png"]})
    assert read(job, "pvc://images") == {0: None}
    job.write("pvc/other", {"data.yaml": "val: ../images\nnames: [dog]"})
    with pytest.raises(Failure, match="none is found there"):
        read(job, "pvc://other/data.yaml")
