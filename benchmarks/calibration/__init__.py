"""The one-pass calibrator, beside those of ONNX Runtime and furiosa-quantizer."""
