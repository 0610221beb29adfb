"""Recipes for the CPU, applied with ONNX Runtime, and the search for the best of them."""
