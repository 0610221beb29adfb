"""The spec of a QuantizedModel, one module per section. Empty, so that a server imports only its own."""
