"""Small ONNX models from text, and ONNX Runtime's results for them."""

import numpy as np
import onnx
import onnxruntime

import parigrad as pg


def parsed(text, opset=18, functions="", **initializers):
    """`text` is a graph without its name, in ONNX's textual syntax."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} model {text} {functions}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items()
    )
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def in_onnxruntime(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {x.name: np.asarray(y) for x, y in zip(session.get_inputs(), inputs, strict=True)})


def assert_matches(model, *inputs, run=None):
    results = (run or pg.from_onnx(model))(*inputs)
    assert type(results) is tuple
    for actual, expected in zip(results, in_onnxruntime(model, *inputs), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=2e-5, strict=True)
