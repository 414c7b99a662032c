"""A whole fitted estimator as one file: safetensors for `fastnn.load`, or ONNX."""
