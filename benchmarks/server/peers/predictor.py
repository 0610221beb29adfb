"""The model as each peer runs it: the same file and options, called straight from the event loop.

That is the cheapest way there is, since it saves the peers a change of thread.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

ARTIFACT, HTTP_PORT, GRPC_PORT = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])

_options = onnxruntime.SessionOptions()
_options.intra_op_num_threads = 1
for _key, _value in json.loads(sys.argv[4]).items():
    _options.add_session_config_entry(_key, _value)
_session = onnxruntime.InferenceSession(str(ARTIFACT / "model.onnx"), _options, ["CPUExecutionProvider"])

if (ARTIFACT / "task" / "tokenizer.json").exists():
    from tokenizers import Tokenizer

    _tokenizer = Tokenizer.from_file(str(ARTIFACT / "task" / "tokenizer.json"))
    _tokenizer.no_padding()


def from_tensor(tensor: NDArray[Any]) -> NDArray[Any]:
    output: NDArray[Any] = _session.run(None, {"x": tensor})[0]
    return output


def from_text(text: str) -> NDArray[Any]:
    ids = np.array([_tokenizer.encode(text).ids])
    output: NDArray[Any] = _session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
    return output
