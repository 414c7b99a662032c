"""A trained model in another form: folded for inference, as a Numba function, or in ONNX."""
