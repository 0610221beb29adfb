"""Embeddings and reranking in the protocols that search clients speak: one module for each."""

from quantfleet_runtime.serving.search import cohere, openai, tei
from quantfleet_runtime.serving.search.route import Route

__all__ = ["ROUTES", "Route"]

ROUTES: dict[str, Route] = openai.ROUTES | cohere.ROUTES | tei.ROUTES
