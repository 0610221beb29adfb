"""grpc_caller.py ADDRESS MODEL TEXT COUNT: prints the revision that answered each call."""

import sys

import numpy as np
import tritonclient.grpc as triton

if __name__ == "__main__":
    address, model, text, count = sys.argv[1:]
    tensor = triton.InferInput("text", [1], "BYTES").set_data_from_numpy(np.array([text], object))
    with triton.InferenceServerClient(address, channel_args=[("grpc.enable_http_proxy", 0)]) as client:
        for _ in range(int(count)):
            print(client.infer(model, [tensor]).get_response().model_version)
