"""The files of Furiosa's repositories, around one tiny tensor."""

import json

import numpy as np
from safetensors.numpy import save

from tests.support.fxb import write_bundle
from tests.support.llm_configs import QWEN3

GPT_OSS = {
    **QWEN3,
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "quantization_config": {"quant_method": "mxfp4"},
}
"""Of a family and a format that no gate here can run."""
EMBEDDER = {"modules.json": [], "1_Pooling/config.json": {}, "chat_template.jinja": None}
RERANKER = {"modules.json": [], "config_sentence_transformers.json": {"model_type": "CrossEncoder"}}


def repository(scratch, changes=None, config=GPT_OSS, **bundle):
    """Contents by name. In `changes`, None removes a file, and whatever is not bytes is written as JSON."""
    files = {
        "config.json": config,
        "tokenizer.json": {},
        "chat_template.jinja": b"{{ messages }}",
        "model.safetensors": save({"blocks": np.arange(8, dtype=np.uint8)}),
        "model-2.fxb": write_bundle(scratch / "bundle", config, **bundle).read_bytes(),
        **(changes or {}),
    }
    return {
        name: content if isinstance(content, bytes) else json.dumps(content).encode()
        for name, content in files.items()
        if content is not None
    }
