from dataclasses import replace

import pytest
from pydantic import ValidationError

from quantfleet_api.spec.data import DataSource, Source, mounted


def test_a_pin_follows_the_selected_content_and_not_the_place(job, cli):
    files = {"config.json": "{}", "onnx/model.onnx": "weights"}
    job.write("pvc/models/bert", {**files, "notes.md": "a", ".DS_Store": "b"})
    folder = cli.write("copy", files)
    on_volume = job.fetch("pvc://models/bert", lambda names: [n for n in names if n != "notes.md"])
    assert on_volume.files == tuple(files)
    assert on_volume.pin.content == cli.fetch("copy").pin.content
    (folder / "config.json").write_text("{ }")
    assert on_volume.pin.content != cli.fetch(f"file://{folder}").pin.content


def test_a_configmap_is_read_through_the_links_that_the_kubelet_makes(job):
    root = job.write("configmap/rows", {"..2024_01_01/rows.csv": "text,label\nwoof,dog\n"})
    (root / "..data").symlink_to("..2024_01_01")
    (root / "rows.csv").symlink_to("..data/rows.csv")
    for uri in ("configmap://rows", "configmap://rows/rows.csv"):
        assert [sample.label for sample in job.read(uri).samples] == [1]


def test_a_model_cache_on_a_volume_is_read_through_its_links(job):
    root = job.write("pvc/cache", {"blobs/abc": "weights", "snapshots/1/config.json": "{}"})
    (root / "snapshots/1/model.safetensors").symlink_to("../../blobs/abc")
    (root / "snapshots/1/loop").symlink_to(".")
    assert job.contents("pvc://cache/snapshots/1") == {"config.json": "{}", "model.safetensors": "weights"}


@pytest.mark.parametrize("path", ["../../secret/s3/key", "../other", "file", "folder", "folder/key", ""])
def test_a_job_reads_nothing_outside_the_volume(job, path):
    secret = job.write("secret/s3", {"key": "hunter2"})
    job.write("pvc/other", {"a": "b"})
    root = job.write("pvc/data", {})
    (root / "file").symlink_to(secret / "key")
    (root / "folder").symlink_to("../../secret/s3")
    assert "leads outside its volume" in job.refusal(f"pvc://data/{path}")


def test_a_table_cannot_name_an_image_outside_the_volume(job):
    secret = job.write("secret/s3", {"key.png": "hunter2"})
    job.write("pvc/data", {"metadata.csv": f"file_name\n{secret}/key.png\n"})
    with pytest.raises(Exception, match="leads outside its volume"):
        job.read("pvc://data/metadata.csv", "image")


def test_a_job_refuses_local_paths_and_the_cli_says_what_stands_in_for_a_volume(job, cli, tmp_path):
    for uri in (tmp_path, f"file://{tmp_path}"):
        assert "is a local path, which a Job cannot read" in job.refusal(uri)
        with pytest.raises(ValidationError, match="local paths work only"):
            DataSource.model_validate({"uri": str(uri)})
    assert "only in a cluster; to build here, pass --volume data=DIR" in cli.refusal("pvc://data/a")
    assert "put the ConfigMap in the same file" in cli.refusal("configmap://rows")


def test_the_cli_reads_a_folder_that_stands_in_for_a_volume(cli, tmp_path):
    (cli.write("volumes/pvc", {}) / "data").symlink_to(cli.write("folder", {"bert/config.json": "{}"}))
    cli.access = replace(cli.access, volumes=tmp_path / "volumes")
    assert cli.contents("pvc://data/bert") == {"config.json": "{}"}
    assert "pass --volume other=DIR" in cli.refusal("pvc://other")


def test_a_mistake_is_answered_with_what_is_there(job, cli):
    job.write("pvc/data", {"train.csv": "a", "dev.csv": "b", "empty/.keep": ""})
    assert "does not exist (data/ has: dev.csv, empty, train.csv)" in job.refusal("pvc://data/trian.csv")
    assert "holds no files" in job.refusal("pvc://data/empty")
    assert "is a folder" in job.refusal("pvc://data", sha256="0" * 64)
    assert "use one of" in cli.refusal("ftp://127.0.0.1/a")


def test_the_operator_learns_what_to_mount():
    assert mounted(Source(uri="pvc://my.claim/a/b")) == ("pvc", "my.claim")
    assert mounted(Source(uri="configmap://rows")) == ("configmap", "rows")
    assert mounted(Source(uri="s3://pvc/a")) is None
    for uri in ("pvc://../secret", "pvc://Claim/a", "pvc:///a"):
        with pytest.raises(ValidationError, match="must name a claim"):
            Source(uri=uri)
