import json
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.server.environments import python_of
from hack.host import run
from quantfleet_runtime.serving import codec
from quantfleet_runtime.serving.grpc.messages import MESSAGES
from tests.serving.artifacts import extremes, picture

pytestmark = pytest.mark.slow


class Triton:
    def __init__(self, protocol):
        self.protocol = protocol
        self.module = getattr(tritonclient, protocol)

    def connect(self, server):
        return self.module.InferenceServerClient(getattr(server, self.protocol))

    def inputs(self, **arrays):
        return [
            self.module.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
            for name, a in arrays.items()
        ]


@pytest.fixture(params=["http", "grpc"])
def triton(request):
    return Triton(request.param)


def texts(*values):
    return np.array(values, object)


def test_tritonclient_reads_health_and_metadata(triton, words):
    as_json = {"as_json": True} if triton.protocol == "grpc" else {}
    with triton.connect(words) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("model")
        assert client.is_model_ready("model", "1")
        assert client.get_server_metadata(**as_json)["name"] == "quantfleet"
        assert client.get_model_metadata("model", **as_json)["inputs"][0]["name"] == "text"


def test_tritonclient_gets_labels_for_text(triton, words):
    with triton.connect(words) as client:
        inputs = triton.inputs(text=texts("good", "bad"))
        result = client.infer("model", inputs)
        assert result.as_numpy("label").tolist() == [b"positive", b"negative"]
        only = client.infer("model", inputs, outputs=[triton.module.InferRequestedOutput("score")])
        assert only.as_numpy("label") is None
        np.testing.assert_array_equal(only.as_numpy("score"), result.as_numpy("score"))


def test_tritonclient_sends_image_files_as_they_are(triton, colours):
    with triton.connect(colours) as client:
        result = client.infer("model", triton.inputs(image=texts(picture("blue", "JPEG"), picture("red"))))
    assert result.as_numpy("label").tolist() == [b"blue", b"red"]


def test_tritonclient_round_trips_every_datatype(triton, echo):
    arrays = {datatype: extremes(datatype) for datatype in codec.DTYPES}
    with triton.connect(echo) as client:
        result = client.infer("model", triton.inputs(**arrays))
    assert [v.decode() for v in result.as_numpy("same_BYTES").flat] == list(arrays.pop("BYTES").flat)
    for datatype, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"same_{datatype}"), array, strict=True)


def test_tritonclient_mixes_json_and_binary_tensors(echo):
    http = tritonclient.http
    inputs = [
        http.InferInput(datatype, [2, 2], datatype).set_data_from_numpy(extremes(datatype), n % 2 == 1)
        for n, datatype in enumerate(codec.DTYPES)
    ]
    outputs = [http.InferRequestedOutput(f"same_{d}", n % 3 == 1) for n, d in enumerate(codec.DTYPES)]
    with http.InferenceServerClient(echo.http) as client:
        result = client.infer("model", inputs, outputs=outputs, request_compression_algorithm="deflate")
    for n, datatype in enumerate(codec.DTYPES):
        assert ("data" in result.get_output(f"same_{datatype}")) == (n % 3 != 1)
        np.testing.assert_array_equal(result.as_numpy(f"same_{datatype}"), extremes(datatype))


def test_tritonclient_shows_why_a_request_was_refused(triton, words):
    with triton.connect(words) as client:
        with pytest.raises(InferenceServerException, match="there is no model 'other'") as refusal:
            client.infer("other", triton.inputs(text=texts("good")))
        assert refusal.value.status() in ("404", "StatusCode.NOT_FOUND")
        with pytest.raises(InferenceServerException, match="this model takes text") as refusal:
            client.infer("model", triton.inputs(sentence=texts("good")))
        assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_typed_grpc_contents_are_answered_in_kind(words):
    request = MESSAGES["ModelInferRequest"](model_name="model", id="7")
    request.inputs.add(name="text", datatype="BYTES", shape=[1]).contents.bytes_contents.append(b"bad")
    with grpc.insecure_channel(words.grpc) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        response = MESSAGES["ModelInferResponse"].FromString(infer(request.SerializeToString()))
        assert (response.id, list(response.outputs[0].contents.bytes_contents)) == ("7", [b"negative"])
        for message, code in ((b"\xff\xff", "INVALID_ARGUMENT"), (bytes(3 << 20), "RESOURCE_EXHAUSTED")):
            with pytest.raises(grpc.RpcError) as refusal:
                infer(message)
            assert refusal.value.code().name == code


def test_kserves_client_works_over_rest_and_grpc(words):
    printed = run(
        python_of("kserve"), "-I", Path(__file__).parent / "kserve_client.py", words.http, words.grpc
    )
    expected = [True, True, True, ["positive", "negative"], ["positive", "negative"], [[-4, 4]], [[-4, 4]]]
    assert json.loads(printed.splitlines()[-1]) == {"rest": expected, "grpc": expected}
