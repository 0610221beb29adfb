import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.utils import serialize_byte_tensor

from quantfleet_runtime.serving import codec, plain
from quantfleet_runtime.serving.errors import RequestError
from quantfleet_runtime.serving.grpc import messages as grpc_messages
from quantfleet_runtime.serving.json_limits import MAX_DEPTH, check_json
from quantfleet_runtime.serving.rest_messages import parse_request, read_inputs

examples = settings(deadline=None, database=None, max_examples=150)

datatypes = st.sampled_from(list(codec.DTYPES))
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\[]{},'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('a"['), inner, max_size=2),
    max_leaves=8,
)


@st.composite
def tensors(draw, *, for_json, shape=shapes):
    datatype = draw(datatypes)
    dtype = codec.DTYPES[datatype]
    if datatype == "BYTES":
        elements = st.text() | st.text('"\\[],') if for_json else st.binary()
    else:
        elements = {"allow_nan": False, "allow_infinity": False} if for_json else None
    return datatype, draw(arrays.arrays(dtype, shape, elements=elements))


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@examples
@given(tensors(for_json=True), st.booleans(), st.sampled_from([None, 1]))
def test_any_tensor_survives_json_flat_or_nested(drawn, nested, indent):
    datatype, tensor = drawn
    data = tensor.tolist() if nested and tensor.ndim else codec.to_values(tensor)
    assert_same(
        codec.from_json("x", datatype, tensor.shape, json.dumps(data, indent=indent).encode()), tensor
    )


@examples
@given(tensors(for_json=False), st.integers(0, 7))
def test_any_tensor_survives_binary_data_at_any_offset(drawn, offset):
    datatype, tensor = drawn
    data = codec.to_bytes(tensor)
    if datatype == "BYTES" and tensor.size:
        assert data == serialize_byte_tensor(tensor).item()
    read = codec.from_bytes("x", datatype, tensor.shape, memoryview(bytes(offset) + data)[offset:])
    assert_same(read, tensor)
    assert read.flags.aligned


@examples
@given(tensors(for_json=False), st.booleans())
def test_any_tensor_survives_grpc_raw_or_typed(drawn, raw):
    _, tensor = drawn
    messages = grpc_messages.MESSAGES
    asked = messages["ModelInferRequest"](raw_input_contents=[b""] if raw else [])
    response = messages["ModelInferResponse"].FromString(
        grpc_messages.write_response(asked, {"x": tensor}, "1")
    )
    request = messages["ModelInferRequest"](raw_input_contents=response.raw_output_contents)
    request.inputs.add().ParseFromString(response.outputs[0].SerializeToString())
    assert_same(grpc_messages.read_inputs(request, 1 << 20)["x"], tensor)


@examples
@given(tensors(for_json=False), st.integers(1, 5), st.booleans())
def test_binary_data_of_the_wrong_length_is_refused(drawn, change, longer):
    datatype, tensor = drawn
    data = codec.to_bytes(tensor)
    with pytest.raises(RequestError):
        codec.from_bytes(
            "x", datatype, tensor.shape, data + bytes(change) if longer or not data else data[:-change]
        )


@examples
@given(
    datatypes, shapes | st.lists(st.integers(-1, 1 << 63), max_size=3), json_values, st.binary(max_size=12)
)
def test_any_request_is_read_as_declared_or_refused(datatype, shape, data, binary):
    declared = {"name": "x", "datatype": datatype, "shape": shape}
    for item, tail in (({"data": data}, b""), ({"parameters": {"binary_data_size": len(binary)}}, binary)):
        with contextlib.suppress(RequestError):
            request = parse_request(json.dumps({"inputs": [declared | item]}).encode())
            tensor = read_inputs(request.inputs, memoryview(tail), 1 << 20)["x"]
            assert (tensor.shape, tensor.dtype) == (tuple(shape), codec.DTYPES[datatype])


@examples
@given(arrays.array_shapes(min_dims=0, max_dims=5, max_side=3))
def test_a_plain_tensors_shape_is_read_from_its_nesting(shape):
    assert plain.shape_of(json.dumps(np.ones(shape).tolist()).encode()) == list(shape)


@examples
@given(json_values, st.integers(MAX_DEPTH - 4, MAX_DEPTH + 1))
def test_nesting_is_limited_whatever_the_strings_hold(value, levels):
    def depth(item):
        inner = item.values() if isinstance(item, dict) else item
        return 1 + max(map(depth, inner), default=0) if isinstance(item, list | dict) else 0

    text = b"[" * levels + json.dumps(value).encode() + b"]" * levels
    with pytest.raises(RequestError) if levels + depth(value) > MAX_DEPTH else contextlib.nullcontext():
        check_json(text)


@pytest.mark.parametrize(
    ("datatype", "shape", "data"),
    [
        ("UINT8", [1], "[256]"),
        ("UINT64", [1], "[-1]"),
        ("INT64", [1], "[9223372036854775808]"),
        ("INT32", [1], "[1.5]"),
        ("INT32", [1], "[true]"),
        ("BOOL", [1], "[1]"),
        ("FP32", [1], "[1e39]"),
        ("FP16", [1], "[70000]"),
        ("FP32", [1], '["1"]'),
        ("FP32", [1], "[null]"),
        ("FP32", [2, 2], "[[1, 2, 3], [4]]"),
        ("FP32", [2, 1], "[[1], []]"),
        ("FP32", [2, 0], "[[1], [2]]"),
        ("BYTES", [2, 1], '[["a", "b"], []]'),
    ],
)
def test_values_are_never_coerced(datatype, shape, data):
    with pytest.raises(RequestError, match="input 'x'"):
        codec.from_json("x", datatype, shape, data.encode())


@pytest.mark.parametrize("nested", [False, True])
def test_a_large_array_is_read_in_pieces_without_loss(nested):
    tensor = np.random.default_rng(0).random((300, 200), np.float32)
    text = json.dumps((tensor if nested else tensor.ravel()).tolist()).encode()
    assert_same(codec.from_json("x", "FP32", tensor.shape, text), tensor)
