import pytest

from quantfleet_runtime.store import open_store
from quantfleet_runtime.store.manifest import describe
from tests.support.registry import docker_config, running_registry

FILES = {"config.json": "{}", "onnx/model.onnx": "weights"}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry"), htpasswd=True) as address:
        yield address


@pytest.fixture
def digest(job, host):
    login = job.write("login", {".dockerconfigjson": docker_config(host)})
    return open_store(f"http://{host}/models/bert", login).push(job.write("pushed", FILES), "v1")


def test_an_artifact_is_read_by_tag_or_digest_and_pinned_to_its_digest(job, host, digest):
    options = {"secret": {".dockerconfigjson": docker_config(host)}, "plainHttp": True}
    assert job.contents(f"oci://{host}/models/bert@{digest}", **options) == FILES
    assert job.fetch(f"oci://{host}/models/bert:v1", **options).pin.content == digest
    assert job.refusal(f"oci://{host}/models/bert:v2", **options).startswith("SourceNotFound")


@pytest.mark.usefixtures("digest")
def test_a_wrong_password_is_reported_and_not_shown(job, host):
    secret = {".dockerconfigjson": docker_config(host, "hunter2")}
    refused = job.refusal(f"oci://{host}/models/bert:v1", secret=secret, plainHttp=True)
    misplaced = job.refusal(f"oci://me:hunter2@{host}/models/bert:v1", plainHttp=True)
    assert refused.startswith("SourceDenied")
    assert "use secretRef" in misplaced
    assert "hunter2" not in refused + misplaced


def test_a_secrets_ca_is_trusted(job, serve):
    manifest = describe(job.write("pushed", FILES))
    files = {f"/v2/bert/blobs/{blob.digest}": FILES[name].encode() for name, blob in manifest.files.items()}
    server = serve({**files, "/v2/bert/manifests/v1": manifest.content}, tls=True)
    server.files[f"/v2/bert/manifests/{manifest.digest}"] = manifest.content
    uri = f"oci://127.0.0.1:{server.server_port}/bert:v1"
    assert job.contents(uri, secret={"ca.crt": server.authority}) == FILES
    assert "not trusted; set secretRef to a Secret with ca.crt" in job.refusal(uri)
