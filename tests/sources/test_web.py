import base64
import gzip
import hashlib
import io
import logging

import pytest
from PIL import Image

from quantfleet_api.spec.data import public_uri

BIG = bytes(range(256)) * 4096


def test_a_file_is_pinned_to_its_sha256_and_checked_against_the_manifests(job, serve):
    url, digest = serve({"/m.onnx": BIG}).url + "/m.onnx", hashlib.sha256(BIG).hexdigest()
    fetched = job.fetch(url, sha256=digest)
    assert (fetched.path.name, fetched.pin.content) == ("m.onnx", f"sha256:{digest}")
    assert job.refusal(url, sha256="0" * 64).startswith(
        f"DigestMismatch: model: {url} has the sha256 {digest}"
    )


def test_a_dropped_connection_resumes_where_it_broke(job, serve):
    server = serve({"/m.onnx": BIG})
    server.drops = 2
    assert job.fetch(f"{server.url}/m.onnx").path.read_bytes() == BIG
    assert [seen.headers["Range"] for seen in server.seen] == [None, "bytes=524288-", "bytes=786432-"]


def test_a_file_that_changes_between_attempts_is_not_spliced(job, serve):
    def replace_file(seen):
        if "Range" in seen.headers:
            server.files["/m.onnx"] = BIG[::-1]

    server = serve({"/m.onnx": BIG}, replace_file)
    server.drops = 1
    assert job.fetch(f"{server.url}/m.onnx").path.read_bytes() == BIG[::-1]


def test_a_busy_server_is_tried_again_and_a_broken_one_is_reported(job, serve):
    server = serve({"/m.onnx": b"x"}, lambda _: (503, {}, b"") if len(server.seen) < 3 else None)
    assert job.contents(f"{server.url}/m.onnx") == {"m.onnx": "x"}
    server.files, server.drops = {"/m.onnx": BIG}, 99
    assert job.refusal(f"{server.url}/m.onnx").startswith("SourceUnavailable")
    assert job.refusal(f"{server.url}/other").startswith("SourceNotFound")


@pytest.mark.parametrize(
    ("secret", "header"),
    [
        ({"token": "sesame\n"}, "Bearer sesame"),
        (
            {"username": "me", "password": "sésame"},
            "Basic " + base64.b64encode("me:sésame".encode()).decode(),
        ),
    ],
)
def test_a_secret_opens_a_private_file(job, serve, secret, header):
    server = serve(
        {"/m": b"x"}, lambda seen: None if seen.headers["Authorization"] == header else (401, {}, b"")
    )
    assert job.contents(f"{server.url}/m", secret=secret) == {"m": "x"}
    assert "set secretRef" in job.refusal(f"{server.url}/m")
    refusal = job.refusal(f"{server.url}/m", secret={"token": "hunter2"})
    assert refusal.startswith("SourceDenied")
    assert "hunter2" not in refusal


def test_a_redirect_to_another_server_does_not_carry_the_token(job, serve):
    other = serve({"/m": b"x"})
    first = serve(answer=lambda _: (302, {"Location": f"{other.url}/m"}, b""))
    assert job.contents(f"{first.url}/m", secret={"token": "sesame"}) == {"m": "x"}
    assert other.seen[0].headers["Authorization"] is None


def test_credentials_in_a_url_are_sent_but_never_shown(job, serve, caplog):
    caplog.set_level(logging.INFO)
    server = serve({"/m.onnx": BIG})
    url = server.url.replace("//", "//me:hunter2@") + "/{}?signature=hunter2"
    shown = [job.fetch(url.format("m.onnx")).pin.as_json(), job.refusal(url.format("missing"))]
    server.drops = 99
    shown += [job.refusal(url.format("m.onnx")), job.refusal("https://me:hunter2@127.0.0.1:x/"), caplog.text]
    assert server.seen[0].target.endswith("?signature=hunter2")
    assert server.seen[0].headers["Authorization"].startswith("Basic")
    assert "Retrying" in caplog.text
    assert "hunter2" not in "".join(shown)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://me:a/b?c#d@host/f.csv?sig=1", "https://host/f.csv"),
        ("https://token@host:8443/a@b.csv", "https://host:8443/a@b.csv"),
        ("https://me:pw@host/f.csv?by=me@host&sig=1", "https://host/f.csv"),
        ("oci://host:5000/model@sha256:ab", "oci://host:5000/model@sha256:ab"),
        ("hf://gpt2@main", "hf://gpt2@main"),
    ],
)
def test_a_uri_is_shown_without_its_credentials(uri, shown):
    assert public_uri(uri) == shown


def test_a_private_ca_is_trusted_only_when_given(job, cli, serve, monkeypatch):
    server = serve({"/m": b"x"}, tls=True)
    assert "not trusted; set secretRef to a Secret with ca.crt" in job.refusal(f"{server.url}/m")
    assert job.contents(f"{server.url}/m", secret={"ca.crt": server.authority}) == {"m": "x"}
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(cli.write("pki", {"ca": server.authority}) / "ca"))
    assert cli.contents(f"{server.url}/m") == {"m": "x"}


def test_a_proxy_is_used(job, serve, monkeypatch):
    origin, proxy = serve(), serve({"/m": b"proxied"})
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert job.contents(f"{origin.url}/m") == {"m": "proxied"}


def test_a_page_about_the_file_is_not_read_as_the_file(job, serve):
    server = serve(answer=lambda _: (200, {"Content-Type": "text/html"}, b"\n<!DOCTYPE html><html>"))
    assert "use the direct (raw) link" in job.refusal(f"{server.url}/blob/main/data.csv")


def test_a_gzip_file_is_read_also_when_the_server_calls_it_an_encoding(job, serve):
    server = serve({"/d.csv.gz": gzip.compress(b"text,label\nwoof,dog\n")})
    server.headers = {"Content-Encoding": "gzip"}
    assert [sample.label for sample in job.read(f"{server.url}/d.csv.gz").samples] == [1]


def test_only_the_sampled_images_beside_a_table_are_fetched(job, serve):
    picture = io.BytesIO()
    Image.new("RGB", (2, 2)).save(picture, "PNG")
    files = {f"/set/photo {i}.png": picture.getvalue() for i in range(50)}
    table = "file_name,label\n" + "".join(f"photo {i}.png,dog\n" for i in range(50))
    server = serve({**files, "/set/metadata.csv": table.encode()})
    assert len(job.read(f"{server.url}/set/metadata.csv", "image", count=5).samples) == 5
    assert len(server.seen) == 6
