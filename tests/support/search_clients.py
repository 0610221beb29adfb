"""The stock clients of a retrieval stack, pointed at a running server. None retries or reads a proxy."""

import cohere
import httpx
import openai


def openai_client(server, key="unused"):
    return openai.OpenAI(**_openai_options(server, key))


def langchain_embeddings(server, **options):
    from langchain_openai import OpenAIEmbeddings

    return OpenAIEmbeddings(model="any", **_openai_options(server, "unused"), **options)


def cohere_client(server, version=2, key="unused"):
    kind = cohere.ClientV2 if version == 2 else cohere.Client
    http = httpx.Client(trust_env=False)
    return kind(api_key=key, base_url=f"http://{server.http}", httpx_client=http, max_retries=0)


def _openai_options(server, key):
    return {
        "base_url": f"http://{server.http}/v1",
        "api_key": key,
        "max_retries": 0,
        "http_client": openai.DefaultHttpxClient(trust_env=False),
    }
