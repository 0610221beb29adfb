import gzip
import json
import socket
import struct
import zlib

import pytest

from tests.serving.artifacts import picture
from tests.serving.running import tensor, tokens

TEXT = tensor("text", "BYTES", [1], ["good"])
MASK = tensor("attention_mask", "INT64", [1, 1], [1])
BINARY = "Inference-Header-Content-Length"


def inputs(*tensors, **more):
    return {"json": {"inputs": tensors, **more}}


REFUSED = {
    "broken JSON": ({"data": '{"inputs": ['}, 400, "not an inference request"),
    "no body": ({}, 415, '{"text": ...}'),
    "an image for a text model": ({"data": picture("red")}, 415, '{"text": ...}'),
    "an unknown field": ({"json": {"sentence": "good"}}, 400, "this model takes text"),
    "a number for text": ({"json": {"text": 1}}, 400, "must be a string"),
    "no texts": ({"json": {"text": []}}, 400, "at least one"),
    "uneven pairs": ({"json": {"text": ["a", "b"], "textPair": ["c"]}}, 400, "same number of rows"),
    "ragged plain tensors": ({"json": {"input_ids": [[1, 2], [1]], "attention_mask": [[1]]}}, 400, "nested"),
    "text beside tensors": (inputs(TEXT, MASK), 400, "this model takes"),
    "a missing tensor": (inputs(MASK), 400, "input_ids, attention_mask"),
    "an input twice": (inputs(TEXT, TEXT), 400, "twice"),
    "an unknown output": (inputs(TEXT, outputs=[{"name": "nope"}]), 400, "label, score"),
    "an unknown datatype": (inputs(tensor("input_ids", "LONG", [1], [1])), 400, "not a datatype"),
    "a wrong datatype": (inputs(tensor("input_ids", "FP32", [1, 1], [1]), MASK), 400, "must be INT64"),
    "a wrong rank": (inputs(tensor("input_ids", "INT64", [1], [1]), MASK), 400, "shape [-1, -1]"),
    "too few values": (inputs(tensor("input_ids", "INT64", [1, 2], [1]), MASK), 400, "needs 2 values"),
    "a token that the model lacks": ({"json": tokens(99)}, 400, "cannot run on these tensors"),
    "a huge shape": (inputs(tensor("input_ids", "INT64", [1 << 30] * 2, [1])), 413, "maxRequestBytes"),
    "too many tokens": ({"json": tokens(*[3] * 65)}, 413, "over 64 tokens"),
    "too many texts": ({"json": {"text": [""] * 70_000}}, 413, "65536 rows"),
    "too many strings": ({"json": {"text": [""] * 300_000}}, 413, "strings and objects"),
    "too many empty rows": (inputs(tensor("text", "BYTES", [1, 1], [[]] * 300_000)), 413, "objects"),
    "deep nesting": ({"data": '{"text": ' + "[" * 100_000}, 400, "32 levels"),
    "a large body": ({"data": bytes(3 << 20)}, 413, "maxRequestBytes"),
    "a large chunked body": ({"data": iter([bytes(1 << 20)] * 3)}, 413, "maxRequestBytes"),
    "a body that inflates": (
        {"data": gzip.compress(bytes(3 << 20)), "headers": {"Content-Encoding": "gzip"}},
        413,
        "maxRequestBytes",
    ),
    "a wrong JSON length": ({"json": tokens(3), "headers": {BINARY: "9999"}}, 400, BINARY),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_gets_the_protocols_error_and_is_the_callers_fault(words, case):
    arguments, status, reason = REFUSED[case]
    before = words.outcomes()
    response = words.post(**arguments)
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert reason in response.json()["error"]
    assert words.outcomes() == before | {"invalid": before.get("invalid", 0) + 1}


def test_tokens_up_to_the_models_length_are_answered(words):
    assert words.post(json=tokens(*[3] * 64)).json()["outputs"][0]["data"] == [-128, 128]


def test_wrong_routes_and_methods_get_the_protocols_error(words):
    responses = [words.get("/v1/models"), words.get("/v2/models/other"), words.get("/predict")]
    assert [(r.status_code, list(r.json())) for r in responses] == [(404, ["error"])] * 2 + [(405, ["error"])]


def exchange(server, message):
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(message)
        reply = b""
        while not reply.endswith(b"}") and (more := connection.recv(4096)):
            reply += more
    head, _, body = reply.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)["error"]


def test_a_large_body_is_refused_before_it_is_sent(words):
    assert exchange(words, b"POST /predict HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n")[0] == 413


def test_headers_that_never_end_are_refused(words):
    status, error = exchange(words, b"GET /v2 HTTP/1.1\r\nX-Filler: " + b"x" * 65_600)
    assert (status, "headers" in error) == (431, True)


def test_an_image_with_too_many_pixels_is_refused_from_its_header(colours):
    image = bytearray(picture("red"))
    image[16:24] = struct.pack(">II", 20_000, 20_000)
    image[29:33] = struct.pack(">I", zlib.crc32(image[12:29]))
    response = colours.post("/predict", data=bytes(image))
    assert (response.status_code, "pixels" in response.json()["error"]) == (413, True)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"data": b"\x00not an image"}, "not an image"),
        ({"data": picture("red", "JPEG", (64, 64))[:-30]}, "damaged"),
        ({"data": picture("red", "AVIF").partition(b"mdat")[0] + b"mdat" + bytes(200)}, "damaged"),
        ({"json": {"image": ["aGk=", "cat.jpg"]}}, "element "),
        ({"json": {"image": "cat.jpg"}}, "base64"),
    ],
)
def test_a_bad_image_is_refused_with_the_reason(colours, arguments, reason):
    response = colours.post("/predict", **arguments)
    assert (response.status_code, reason in response.json()["error"]) == (400, True)


def test_an_upload_that_stalls_is_the_callers_fault_and_frees_its_place(start, words_artifact):
    server = start(words_artifact, requestTimeoutMilliseconds=300)
    status, error = exchange(server, b'POST /predict HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"text"')
    assert (status, "still arriving" in error) == (504, True)
    assert server.outcomes() == {"abandoned": 1}
    assert server.metric("quantfleet_abandoned_wait_seconds_count") == 0, "it never waited for an answer"
    assert server.metric("quantfleet_pending_requests") == 0
    assert server.metric("quantfleet_pending_request_bytes") == 0


@pytest.mark.parametrize(("count", "value"), [(1, 2048), (2, 3)])
def test_a_damaged_image_leaves_nothing_in_the_log(colours, count, value):
    samples_per_pixel = struct.pack("<HHIH", 277, 3, 1, 3)
    image = picture("red", "TIFF")
    assert samples_per_pixel in image
    before = colours.log()
    colours.post(
        "/predict", data=image.replace(samples_per_pixel, struct.pack("<HHIH", 277, 3, count, value))
    )
    assert colours.log() == before
