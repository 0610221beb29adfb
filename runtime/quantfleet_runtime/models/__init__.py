"""A user's model, from its files to a float ONNX graph and its task. Only `original` imports torch."""
