"""The proof that a quantized model is still accurate."""
