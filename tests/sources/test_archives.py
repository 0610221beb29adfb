import gzip
import hashlib
import io
import shutil
import tarfile
import zipfile

import pytest

from quantfleet_runtime.sources import archives


def tar_of(*entries):
    """Each entry is a name and its content, or a name, a link's type and its target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, *rest in entries:
            entry = tarfile.TarInfo(name)
            if len(rest) == 2:
                entry.type, entry.linkname = rest
                archive.addfile(entry)
            else:
                entry.size = len(rest[0])
                archive.addfile(entry, io.BytesIO(rest[0]))
    return packed.getvalue()


def zip_of(*entries):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries:
            archive.writestr(name, content)
    return packed.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("named", [True, False])
def test_an_archive_gives_its_files_without_the_wrapper_or_litter(cli, tmp_path, kind, named):
    files = {"config.json": "{}", "onnx/model.onnx": "weights"}
    cli.write("packed/bert", files)
    cli.write("packed/__MACOSX/bert", {"._config.json": "litter"})
    path = tmp_path / shutil.make_archive(str(tmp_path / "model"), kind, tmp_path / "packed")
    path = path if named else path.rename(tmp_path / "download")
    assert cli.contents(path) == files
    assert cli.fetch(path).pin.content == f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"


def test_links_within_an_archive_become_files(cli):
    links = [("model/a", tarfile.SYMTYPE, "../blobs/1"), ("model/b", tarfile.LNKTYPE, "blobs/1")]
    cli.write(".", {"m.tgz": tar_of(*links, ("blobs/1", b"x"))})
    assert cli.contents("m.tgz") == {"blobs/1": "x", "model/a": "x", "model/b": "x"}


@pytest.mark.parametrize(
    "pack",
    [
        lambda outside: tar_of(("../../outside", b"changed")),
        lambda outside: tar_of((str(outside), b"changed")),
        lambda outside: tar_of(("link", tarfile.SYMTYPE, str(outside))),
        lambda outside: tar_of(("link", tarfile.LNKTYPE, "../../outside")),
        lambda outside: tar_of(("up", tarfile.SYMTYPE, "../.."), ("up/outside", b"changed")),
        lambda outside: zip_of(("a/../../../outside", b"changed")),
        lambda outside: zip_of(("..\\..\\outside", b"changed")),
    ],
)
def test_no_entry_leaves_the_archives_folder(cli, tmp_path, pack):
    cli.write(".", {"outside": "kept", "archive": pack(tmp_path / "outside")})
    assert "has an entry that leads outside it" in cli.refusal("archive")
    assert (tmp_path / "outside").read_text() == "kept"


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_the_limits_refuse_an_archive_before_it_fills_the_disk(cli, tmp_path, monkeypatch, pack):
    monkeypatch.setattr(archives, "EXPANSION_FLOOR_BYTES", 10**6)
    monkeypatch.setattr(archives, "MAX_ENTRIES", 10)
    cli.write(
        ".", {"bomb": pack(("zeros", bytes(5 * 10**6))), "many": pack(*((f"{i}", b"") for i in range(11)))}
    )
    assert cli.refusal("bomb").startswith("LimitExceeded: model: bomb unpacks to more than 1 MB")
    assert not list((tmp_path / "scratch").rglob("zeros"))
    assert cli.refusal("many").startswith("LimitExceeded: model: many has more than 10 entries")
    assert not list((tmp_path / "scratch").rglob("9"))
    monkeypatch.setattr(archives, "MAX_BYTES", 10)
    assert "unpacks to more than" in cli.refusal("many")


def test_a_compressed_table_has_the_same_limit(cli, monkeypatch):
    monkeypatch.setattr(archives, "EXPANSION_FLOOR_BYTES", 10**6)
    cli.write(".", {"rows.csv.gz": gzip.compress(b"a\n" * 10**6)})
    with pytest.raises(Exception, match="unpacks to more than 1 MB"):
        cli.read("rows.csv.gz")


@pytest.mark.parametrize(("name", "pack"), [("m.tar.gz", tar_of), ("m.zip", zip_of)])
def test_an_archive_that_was_cut_short_is_refused(cli, name, pack):
    whole = pack(*((f"{i}", hashlib.sha512(bytes(i)).digest() * 9) for i in range(300)))
    cli.write(".", {name: whole[: len(whole) // 2]})
    assert "is damaged or cut short" in cli.refusal(name)


def test_a_plain_tar_that_ends_between_entries_is_refused(cli):
    cli.write(".", {"m.tar": gzip.decompress(tar_of(("a", b"x"), ("b", b"y")))[:1024]})
    assert "is damaged or cut short" in cli.refusal("m.tar")


def test_a_folder_that_holds_only_an_archive_stands_for_it(cli):
    cli.write("data", {"rows.zip": zip_of(("rows/dev.csv", "text,label\nwoof,dog\n"))})
    assert [sample.label for sample in cli.read("data").samples] == [1]
