"""grpc_caller.py ADDRESS MODEL TEXT [COUNT]: prints the revision that answered each call, all on one channel.

Without a count it goes on until its input closes. A call that fails ends it.
"""

import select
import sys

import numpy as np
import tritonclient.grpc as triton

if __name__ == "__main__":
    address, model, text, *count = sys.argv[1:]
    calls = (
        range(int(*count)) if count else iter(lambda: select.select([sys.stdin], [], [], 0.1)[0], [sys.stdin])
    )
    tensor = triton.InferInput("text", [1], "BYTES").set_data_from_numpy(np.array([text], object))
    with triton.InferenceServerClient(address, channel_args=[("grpc.enable_http_proxy", 0)]) as client:
        for _ in calls:
            print(client.infer(model, [tensor]).get_response().model_version, flush=True)
