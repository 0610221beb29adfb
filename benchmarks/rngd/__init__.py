"""The memory that a language model needs to be quantized and gated."""
