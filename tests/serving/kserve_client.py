"""Calls a server with KServe's Python client, in KServe's environment, and prints what came back."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


def requests():
    def request(*inputs):
        return InferRequest("model", list(inputs))

    def array(name, binary):
        given = InferInput(name, [1, 2], "INT64")
        given.set_data_from_numpy(np.array([[3, 3] if name == "input_ids" else [1, 1]]), binary_data=binary)
        return given

    text = InferInput("text", [2], "BYTES")
    text.set_data_from_numpy(np.array([b"good", b"bad"], object), binary_data=True)
    yield request(InferInput("text", [2], "BYTES", ["good", "bad"]))
    yield request(text)
    for binary in (False, True):
        yield request(array("input_ids", binary), array("attention_mask", binary))


def first_output(response):
    values = response.outputs[0].as_numpy().tolist()
    return [value.decode() if isinstance(value, bytes) else value for value in values]


async def main(http, grpc):
    url = f"http://{http}"
    rest = InferenceRESTClient(RESTConfig(protocol="v2"))
    over_rest = [await rest.is_server_live(url), await rest.is_server_ready(url)]
    over_rest.append(await rest.is_model_ready(url, "model"))
    over_rest += [first_output(await rest.infer(url, request, "model")) for request in requests()]
    await rest.close()
    async with InferenceGRPCClient(grpc) as client:
        over_grpc = [await client.is_server_live(), await client.is_server_ready()]
        over_grpc.append(await client.is_model_ready("model"))
        over_grpc += [first_output(await client.infer(request)) for request in requests()]
    print(json.dumps({"rest": over_rest, "grpc": over_grpc}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
