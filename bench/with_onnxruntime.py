"""ONNX Runtime as a contender in inference, on the graph that PyTorch exports."""

import io
import warnings

import numpy as np
import onnxruntime
import pytest
import torch

import fastnn
from bench import cases, with_torch


def graph_of(net, state):
    file = io.BytesIO()
    example = torch.from_numpy(np.zeros((net.batch, net.sizes[0]), cases.dtype_of(net)))
    model = with_torch.model_of(net, state).eval()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(model, (example,), file, input_names=["x"], dynamo=False)
    return file.getvalue()


def predictor(net, state):
    if net.precision == "bfloat16":
        pytest.skip("ONNX Runtime has no bfloat16 products on a CPU")
    dtype, options = cases.dtype_of(net), onnxruntime.SessionOptions()
    options.intra_op_num_threads = fastnn.get_num_threads()
    run = onnxruntime.InferenceSession(graph_of(net, state), options).run
    if net.given:
        return lambda x: run(None, {"x": np.ascontiguousarray(x, dtype)})[0]
    return lambda x: run(None, {"x": x})[0]
