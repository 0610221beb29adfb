"""S3 runs against SeaweedFS, whose XML API also stands in for Google's. Azure has a small stand-in."""

import io
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from obstore.store import S3Store
from PIL import Image

from quantfleet_runtime.sources import buckets
from tests.support.programs import program
from tests.support.registry import free_port, wait_for_port

pytestmark = pytest.mark.slow

KEYS = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "sesame"}
MODEL = {"config.json": "{}", "onnx/modèle 1+1%.onnx": "weights"}
PHOTOS = 1100


@pytest.fixture(autouse=True)
def few_retries(monkeypatch):
    monkeypatch.setattr(buckets, "RETRIES", 2)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweedfs")
    login = {"accessKey": "reader", "secretKey": "sesame"}
    identities = [
        {"name": "owner", "credentials": [login], "actions": ["Admin", "Read", "List", "Write"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [program("weed"), "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    command += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=16",
    ]
    command += [
        "-volume.max=100",
        "-volume.minFreeSpace=0",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    command += ["-s3.port.iceberg=0", "-master.peers=none"]
    command += [f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        wait_for_port(ports["s3.port"], process)
        url = f"http://127.0.0.1:{ports['s3.port']}"
        fill(url, f"http://127.0.0.1:{ports['filer.port']}")
        yield url
    finally:
        process.kill()
        process.wait()


def fill(url, filer):
    picture = io.BytesIO()
    Image.new("RGB", (2, 2)).save(picture, "PNG")
    model = {f"bert/{name}": content.encode() for name, content in MODEL.items()} | {"bert-large/x": b"x"}
    photos = {f"photos/{'cat' if i < 1000 else 'dog'}/{i}.png": picture.getvalue() for i in range(PHOTOS)}
    for bucket, objects in (("public", model), ("private", model | photos)):
        with requests.Session() as session:
            session.trust_env = False
            session.post(f"{filer}/buckets/{bucket}/", timeout=60).raise_for_status()
        config = {"endpoint": url, "access_key_id": "reader", "secret_access_key": "sesame"}
        store = S3Store(bucket, config=config, client_options={"allow_http": True})
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(store.put, objects, objects.values()))


def test_keys_from_a_secret_read_a_folder_or_a_file(job, endpoint):
    secret = {**KEYS, "AWS_ENDPOINT_URL": endpoint + "\n"}
    assert job.contents("s3://private/bert", secret=secret) == MODEL
    assert job.contents("s3://private/bert/config.json", secret=secret) == {"config.json": "{}"}
    job.write("pvc/copy", MODEL)
    assert job.fetch("s3://private/bert/", secret=secret).pin.content == job.fetch("pvc://copy").pin.content


def test_the_cli_takes_the_keys_from_the_environment(cli, endpoint, monkeypatch):
    for name, value in {**KEYS, "AWS_ENDPOINT_URL": endpoint}.items():
        monkeypatch.setenv(name, value)
    assert cli.contents("s3://private/bert", secretRef={"name": "only-in-the-cluster"}) == MODEL


def test_a_registered_model_is_read_from_the_bucket_that_its_server_names(job, endpoint, serve):
    mlflow = serve(
        {"/api/2.0/mlflow/model-versions/get-download-uri": b'{"artifact_uri": "s3://private/bert"}'}
    )
    secret = {**KEYS, "AWS_ENDPOINT_URL": endpoint, "MLFLOW_TRACKING_URI": mlflow.url}
    assert job.contents("models:/bert/3", secret=secret) == MODEL
    assert job.fetch("models:/bert/3", secret=secret).pin.uri == "models:/bert/3"


def test_every_page_is_listed_and_only_the_sample_is_fetched(job, endpoint):
    data = job.read("s3://private/photos", "image", count=60, secret={**KEYS, "AWS_ENDPOINT_URL": endpoint})
    assert data.pin.rows == PHOTOS
    assert {sample.label for sample in data.samples} == {0, 1}
    assert len(list(job.access.scratch.rglob("*.png"))) == 60


@pytest.mark.parametrize(
    "keys",
    [
        {**KEYS, "AWS_SECRET_ACCESS_KEY": "hunter2"},
        {**KEYS, "AWS_ACCESS_KEY_ID": "hunter2"},
        {"AWS_ACCESS_KEY_ID": "hunter2"},
        {},
    ],
)
def test_wrong_credentials_are_reported_and_not_shown(job, endpoint, keys):
    refusal = job.refusal("s3://private/bert", secret={**keys, "AWS_ENDPOINT_URL": endpoint})
    assert refusal.startswith("SourceDenied")
    assert "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the Secret" in refusal
    assert "hunter2" not in refusal


@pytest.mark.parametrize("uri", ["s3://private/bret", "s3://missing/bert"])
def test_a_wrong_name_is_not_found(job, endpoint, uri):
    assert job.refusal(uri, secret={**KEYS, "AWS_ENDPOINT_URL": endpoint}).startswith("SourceNotFound")


def test_a_public_bucket_needs_no_credentials(job, endpoint):
    assert job.contents("s3://public/bert", secret={"AWS_ENDPOINT_URL": endpoint}) == MODEL
    assert job.contents("gs://public/bert", secret={"GOOGLE_BASE_URL": endpoint}) == MODEL


def test_a_dropped_connection_is_made_good(job, serve):
    content = bytes(range(256)) * 4096
    server = serve({"/bucket/m.onnx": content})
    server.drops = 1
    secret = {**KEYS, "AWS_ENDPOINT_URL": server.url}
    assert job.fetch("s3://bucket/m.onnx", secret=secret).path.read_bytes() == content
    server.drops = 99
    assert job.refusal("s3://bucket/m.onnx", secret=secret).startswith("SourceUnavailable")


def test_a_private_ca_and_a_proxy_are_honoured(job, serve, monkeypatch):
    server = serve({"/bucket/m": b"x"}, tls=True)
    secret = {**KEYS, "AWS_ENDPOINT_URL": server.url}
    assert "not trusted; check ca.crt" in job.refusal("s3://bucket/m", secret=secret)
    assert job.contents("s3://bucket/m", secret={**secret, "ca.crt": server.authority}) == {"m": "x"}
    monkeypatch.setenv("HTTP_PROXY", serve({"/bucket/m": b"proxied"}).url)
    assert job.contents("s3://bucket/m", secret={**KEYS, "AWS_ENDPOINT_URL": serve().url}) == {"m": "proxied"}


def temporary_keys(seen):
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
    keys = {"AccessKeyId": "reader", "SecretAccessKey": "sesame", "Token": "t", "Expiration": expiry}
    return 200, {}, json.dumps(keys).encode() if seen.path.endswith("role") else b"role"


def test_a_service_accounts_identity_is_used(job, serve, monkeypatch):
    bucket, agent = serve({"/bucket/m": b"x"}), serve(answer=temporary_keys)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{agent.url}/role")
    monkeypatch.setenv(
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(job.write("sa", {"token": "jwt"}) / "token")
    )
    job.fetch("s3://bucket/m", secret={"AWS_ENDPOINT_URL": bucket.url})
    assert agent.seen[0].headers["Authorization"] == "jwt"
    assert "Credential=reader/" in bucket.seen[-1].headers["Authorization"]


def test_a_service_accounts_token_is_exchanged_for_its_role(job, serve, monkeypatch):
    granted = (
        b"<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
        b"<AccessKeyId>reader</AccessKeyId><SecretAccessKey>sesame</SecretAccessKey>"
        b"<SessionToken>t</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
        b"</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
    )
    bucket, sts = serve({"/bucket/m": b"x"}), serve(answer=lambda _: (200, {}, granted), tls=True)
    for name, value in {
        "AWS_ROLE_ARN": "arn:aws:iam::1:role/reader",
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(job.write("sa", {"token": "hunter2"}) / "token"),
        "AWS_ENDPOINT_URL_STS": sts.url,
        # Should the client ever overlook the stand-in, it gets no further than this.
        "HTTPS_PROXY": serve().url,
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    secret = {"AWS_ENDPOINT_URL": bucket.url, "ca.crt": sts.authority}
    assert job.contents("s3://bucket/m", secret=secret) == {"m": "x"}
    assert "WebIdentityToken=hunter2" in sts.seen[0].target
    assert "Credential=reader/" in bucket.seen[-1].headers["Authorization"]
    sts.answer = lambda _: (403, {}, b"<Error><Code>AccessDenied</Code></Error>")
    refusal = job.refusal("s3://bucket/m", secret=secret)
    assert refusal.startswith("SourceDenied")
    assert "hunter2" not in refusal


def test_the_metadata_server_is_asked_only_on_request(job, serve, monkeypatch):
    bucket, stand_in = serve({"/bucket/m": b"x"}), serve(answer=temporary_keys)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", stand_in.url)
    job.fetch("s3://bucket/m", secret={"AWS_ENDPOINT_URL": bucket.url})
    assert not stand_in.seen
    job.fetch("s3://bucket/m", secret={"AWS_ENDPOINT_URL": bucket.url}, useMetadataServer=True)
    assert "Credential=reader/" in bucket.seen[-1].headers["Authorization"]


def test_google_gets_its_token(job, serve):
    server = serve({"/bucket/m": b"x"})
    assert job.contents("gs://bucket/m", secret={"GOOGLE_BASE_URL": server.url, "GOOGLE_BEARER_TOKEN": "t"})
    assert server.seen[-1].headers["Authorization"] == "Bearer t"
    refusal = job.refusal("gs://bucket/m", secret={"GOOGLE_BASE_URL": server.url, "key.json": '"hunter2"'})
    assert "malformed" in refusal
    assert "hunter2" not in refusal


@pytest.mark.parametrize(
    ("keys", "proof"),
    [
        ({"AZURE_STORAGE_ACCOUNT_KEY": "c2VzYW1l"}, "SharedKey acme:"),
        ({"AZURE_STORAGE_SAS_TOKEN": "?sv=1&sig=sesame"}, "sig=sesame"),
        ({}, "None"),
    ],
)
def test_azure_lists_and_reads_a_container(job, serve, keys, proof):
    listing = (
        b"<EnumerationResults><Blobs><Blob><Name>bert/config.json</Name><Properties>"
        b"<Last-Modified>Tue, 01 Sep 2020 00:00:00 GMT</Last-Modified><Content-Length>2</Content-Length>"
        b"<Content-Type>text/plain</Content-Type></Properties></Blob></Blobs></EnumerationResults>"
    )
    server = serve({"/models/bert/config.json": b"{}", "/models": listing})
    secret = {"AZURE_STORAGE_ACCOUNT_NAME": "acme", "AZURE_STORAGE_ENDPOINT": server.url, **keys}
    assert job.contents("az://models/bert", secret=secret) == {"config.json": "{}"}
    assert all(proof in f"{seen.target} {seen.headers['Authorization']}" for seen in server.seen)


def test_malformed_settings_are_named(job, serve):
    url = serve().url
    assert "AZURE_STORAGE_ACCOUNT_NAME" in job.refusal(
        "az://models/a", secret={"AZURE_STORAGE_ENDPOINT": url}
    )
    assert "endpoint for s3://b/a is malformed" in job.refusal(
        "s3://b/a", secret={"AWS_ENDPOINT_URL": f"{url} x"}
    )
    assert "hunter2" not in job.refusal("s3://key:hunter2@b/a", secret={"AWS_ENDPOINT_URL": url})
