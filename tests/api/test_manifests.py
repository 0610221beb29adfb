"""`quantfleet validate` and the real API server give the same verdict, and name the same field."""

import pytest

from hack.host import Problem
from quantfleet_api.crd import crd, crd_yaml
from quantfleet_api.manifests import read_manifests

HEAD = "apiVersion: quantfleet.dev/v1alpha1\nkind: QuantizedModel\nmetadata: {name: m}\nspec:\n"
BASE = {
    "target": "CPU",
    "model": "{uri: hf://a/b}",
    "calibration": "{data: {uri: pvc://data/train.csv}}",
}
DIGEST = "sha256:" + "0" * 64
DATA = "data: {uri: s3://a/b}"


def manifest(**sections):
    return HEAD + "".join(f"  {name}: {text}\n" for name, text in {**BASE, **sections}.items() if text)


RIGHT = {
    "minimal": manifest(),
    "a whole number for a decimal": manifest(gate="{maxDropPoints: 2}"),
    "a decimal for a whole number": manifest(serving="{replicas: 2.0}"),
    "an exponent": manifest(gate="{maxDropPoints: 1e-1}"),
    "an empty section": manifest(gate="null"),
    "y for true": manifest(suspend="y"),
    "a date as text": manifest(calibration=f"{{{DATA[:-1]}, split: 2026-01-01}}}}"),
    "percentile": manifest(calibration=f"{{{DATA}, method: Percentile, percentile: 99.9}}"),
    "an artifact": manifest(model="", calibration="", artifact=f'{{uri: "oci://host/m@{DIGEST}"}}'),
    "MLflow's registry": manifest(model='{uri: "models:/reviews@champion"}'),
    "scales": manifest(
        quantization="{overrides: [{tensor: w, axis: 0, scale: [0.1, 2], zeroPoint: [0, 0]}]}"
    ),
    "empty metadata": manifest().replace("name: m", "name: m, namespace: null, labels: null"),
    "labels": manifest().replace("name: m", "name: m.v1, labels: {a.io/b_c: V1.2, d: ''}"),
    "a language model's server": manifest(target="RNGD", serving="{server: {reasoningParser: qwen3}}"),
    "Warboy": manifest(target="Warboy", warboy="{batchSize: 4}"),
    "RNGD": manifest(target="RNGD", rngd="{tensorParallelSize: 8}", gate="{maxKLDivergence: 0.01}"),
    "as published": manifest(target="RNGD", calibration="", rngd="{asPublished: true, maxModelLength: 256}"),
    "RNGD with no calibration": manifest(target="RNGD", calibration="", gate=f"{{{DATA}}}"),
}
WRONG = {
    "spec.target": manifest(target="GPU"),
    "spec.model": manifest(model=""),
    "spec.calibration": manifest(calibration=""),
    "spec.calibration.data": manifest(calibration="{samples: 10}"),
    "spec.calibration.samples": manifest(calibration=f"{{{DATA}, samples: 0}}"),
    "spec.calibration.percentile": manifest(calibration=f"{{{DATA}, percentile: 99}}"),
    "spec.calibration.data.uri": manifest(calibration="{data: {uri: /etc/passwd}}"),
    "spec.model.uri": manifest(model="{uri: ftp://a/b}"),
    "spec.gate.maxDrop": manifest(gate="{maxDrop: 1}"),
    "spec.gate.maxDropPoints": manifest(gate="{maxDropPoints: 101}"),
    "spec.serving.replicas": manifest(serving='{replicas: "2"}'),
    "spec.quantization": manifest(target="Warboy", quantization="{approach: Dynamic}"),
    "spec.rngd": manifest(rngd="{tensorParallelSize: 8}"),
    "spec.gate.maxTokens": manifest(target="RNGD", gate="{maxTokens: 100}"),
    "spec.serving.server": manifest(target="RNGD", serving="{server: {threads: 2}}"),
    "spec.serving.service": manifest(target="RNGD", serving="{service: {grpcPort: 9000}}"),
    "spec.warboy": manifest(warboy="{batchSize: 4}"),
    "spec.artifact": manifest(artifact=f'{{uri: "oci://host/m@{DIGEST}"}}'),
    "spec.artifact.uri": manifest(model="", calibration="", artifact="{uri: oci://host/m:latest}"),
    "metadata.name": manifest().replace("name: m", "name: My_Model"),
    "metadata.lables": manifest().replace("name: m", "name: m, lables: {a: b}"),
}


@pytest.fixture(scope="module")
def api_server(control_plane):
    control_plane.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=crd_yaml())
    control_plane.wait_for_crd()
    return lambda text: control_plane.kubectl("create", "--dry-run=server", "-o=json", "-f", "-", stdin=text)


def problems(text, **options):
    content = text if isinstance(text, bytes) else text.encode()
    return [(problem.line, problem.text) for problem in read_manifests(content, **options).problems]


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_manifest_passes_both(case, api_server):
    assert problems(RIGHT[case]) == []
    stored = read_manifests(api_server(RIGHT[case]).encode()).models[0]
    # What the API server adds must not look like a change of the build.
    assert stored.spec.build_fields() == read_manifests(RIGHT[case].encode()).models[0].spec.build_fields()


@pytest.mark.parametrize("field", WRONG)
def test_a_wrong_manifest_is_refused_by_both_naming_the_field(field, api_server):
    assert [text.partition(":")[0] for _, text in problems(WRONG[field])] == [field]
    with pytest.raises(Problem, match=field):
        api_server(WRONG[field])


@pytest.mark.parametrize(
    ("target", "sections", "words"),
    [
        ("RNGD", {"calibration": ""}, "needs text"),
        ("RNGD", {"calibration": "", "rngd": "{asPublished: false}"}, "needs text"),
        ("RNGD", {"rngd": "{asPublished: true}"}, "scores nothing"),
        ("RNGD", {"calibration": "", "rngd": "{asPublished: true}", "gate": "{baseline: {}}"}, "no limit"),
        ("RNGD", {"calibration": "", "rngd": "{asPublished: true, precision: FP8}"}, "compiles nothing"),
        ("RNGD", {"quantization": "{approach: Dynamic}"}, "one FP8 format"),
        ("RNGD", {"model": "{uri: hf://a/b, allowPickle: true}"}, "only safetensors"),
        ("RNGD", {"model": "{uri: hf://a/b, maxLength: 64}"}, "generate text"),
        ("RNGD", {"calibration": f"{{{DATA}, method: Entropy}}"}, "largest value"),
        ("RNGD", {"gate": "{maxDropPoints: 1}"}, "gated on perplexity"),
        ("RNGD", {"gate": f"{{{DATA[:-1]}, columns: {{label: y1}}}}}}"}, "reads the columns"),
        ("RNGD", {"gate": f"{{{DATA[:-1]}, columns: {{text: a, messages: b}}}}}}"}, "one text or one chat"),
        ("CPU", {"quantization": "{overrides: [{tensor: w, scale: [1]}]}"}, "go together"),
        (
            "CPU",
            {"quantization": "{overrides: [{tensor: w, scale: [1, 2], zeroPoint: [0, 0]}]}"},
            "go together",
        ),
        (
            "CPU",
            {"quantization": "{overrides: [{tensor: w, scale: [1], zeroPoint: [0], max: 1}]}"},
            "without effect",
        ),
        ("CPU", {"quantization": "{overrides: [{tensor: w, axis: 0, max: 1}]}"}, "a range of its own"),
        ("Warboy", {"warboy": "{uint8PixelOutputs: true, pixelOutputs: [a]}"}, "means all"),
        ("CPU", {"gate": "{maxKLDivergence: 1}"}, "only RNGD is gated"),
        ("CPU", {"calibration": f"{{{DATA[:-1]}, columns: {{messages: b}}}}}}"}, "only RNGD reads chats"),
    ],
)
def test_an_option_that_the_target_cannot_honour_is_refused_by_both(target, sections, words, api_server):
    text = manifest(target=target, **sections)
    ((_, problem),) = problems(text)
    assert words in problem
    with pytest.raises(Problem, match=words):
        api_server(text)


@pytest.mark.parametrize(
    ("metadata", "field"),
    [
        ("name: llama-.1", "metadata.name"),
        ("name: m, labels: {model: microsoft/resnet-50}", "metadata.labels"),
        ("name: m, annotations: {my note: text}", "metadata.annotations"),
    ],
)
def test_wrong_metadata_is_refused_by_both(metadata, field, api_server):
    text = manifest().replace("name: m", metadata)
    ((_, problem),) = problems(text)
    assert problem.startswith(field)
    with pytest.raises(Problem, match=field):
        api_server(text)


def test_a_refused_uri_is_quoted_without_its_credentials():
    ((_, text),) = problems(manifest(model='"https://me:sesame@host/m.onnx?signature=sesame"'))
    assert text.endswith("not 'https://host/m.onnx'")


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        (
            {"gate": "{max_drop_points: 1}"},
            "spec.gate.max_drop_points: unknown field; did you mean maxDropPoints?",
        ),
        ({"replicas": "2"}, "spec.replicas: unknown field; did you mean spec.serving.replicas?"),
        ({"quantization": "{approach: static}"}, "did you mean Static?"),
        ({"gate": "1.0"}, "spec.gate: must be a mapping with fields such as data"),
    ],
)
def test_a_slip_gets_its_line_and_what_was_meant(sections, expected):
    other_kinds = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\n---\n---\n"
    ((line, text),) = problems(other_kinds + manifest(**sections))
    assert line == 13
    assert expected in text


def test_local_paths_pass_only_for_a_local_build():
    text = manifest(model="{uri: ./model}")
    assert problems(text, local=True) == []
    assert "quantfleet build" in problems(text)[0][1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_reads_the_same(encoding):
    found = read_manifests(manifest().replace("\n", "\r\n").encode(encoding))
    assert found.models == read_manifests(manifest().encode()).models != []


@pytest.mark.parametrize(
    ("content", "line", "expected"),
    [
        (manifest() + "  target: Warboy\n", 8, "target is set twice"),
        (manifest() + "\tgate: {}\n", 8, "indent with spaces"),
        (manifest().replace("QuantizedModel", "QuantisedModel"), 2, "did you mean QuantizedModel?"),
        ("just text", 1, "not a Kubernetes object"),
        (b"\xff\x00\x01", 1, "not YAML"),
    ],
)
def test_a_broken_file_is_explained(content, line, expected):
    ((found, text),) = problems(content)
    assert (found, expected in text) == (line, True), text


def test_every_field_has_a_description():
    def undescribed(schema, path):
        for name, child in (schema.get("items") or schema).get("properties", {}).items():
            if not child.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(child, f"{path}.{name}")

    assert list(undescribed(crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"], "")) == []


def test_the_crd_fits_in_the_annotation_of_a_client_side_apply():
    assert len(crd_yaml().encode()) < 256 * 1024
