"""OpenVINO as a contender in inference, on the graph that ONNX Runtime gets."""

import sys

import numpy as np
import pytest

import fastnn
from bench import with_onnxruntime

sys.modules["openvino.tools.ovc"] = None  # importing its converter would send telemetry

import openvino  # noqa: E402

_TYPES = {"float32": "f32", "bfloat16": "bf16"}  # left alone, it would round where it can


def predictor(net, state):
    if net.precision not in _TYPES:
        pytest.skip("OpenVINO has no float64 products")
    core = openvino.Core()
    options = {
        "INFERENCE_PRECISION_HINT": _TYPES[net.precision],
        "INFERENCE_NUM_THREADS": fastnn.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # two virtual cores may look like one
    }
    graph = with_onnxruntime.graph_of(net._replace(precision="float32"), state)
    request = core.compile_model(core.read_model(graph), "CPU", options).create_infer_request()
    return lambda x: request.infer([np.ascontiguousarray(x, np.float32)], share_inputs=True)[0]
