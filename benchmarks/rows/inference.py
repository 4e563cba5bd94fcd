"""Inference on one example, against ONNX Runtime on the same model exported from PyTorch."""

import io
import warnings
from functools import partial

import numpy as np

from benchmarks.contenders import plain
from benchmarks.contenders.suite import SUITE
from benchmarks.results import OURS, Result, geometric_mean
from benchmarks.timing import take_turns

MODELS = {
    "resnet": ("ResNet-50", SUITE["resnet"]),
    "mobilenet": ("MobileNetV2", SUITE["mobilenet"]),
    "encoder": ("an encoder of 6 layers, 384 wide, on 128 tokens", SUITE["encoder"]),
}


def _workload(key):
    model = MODELS[key][1]
    build = partial(model.build, width=384) if key == "encoder" else model.build
    return build, model.draw(np.random.default_rng(0), 1, model.on_cpu[1])


def ours(key):
    (build, inputs), library = _workload(key), plain.Parigrad("cpu", compiled=True)
    return partial(library.compile(library.model(build).eval()), *map(library.array, inputs))


def onnx_runtime(key):
    import onnxruntime
    import torch

    (build, inputs), library, file = _workload(key), plain.Torch("cpu"), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(library.model(build).eval(), tuple(map(library.array, inputs)), file, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    feed = {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def _infer(call, count):
    for _ in range(count):
        answer = np.asarray(call())
    return answer


def run(peers):
    contenders, results = {OURS: ours} | ({"ONNX Runtime": onnx_runtime} if peers else {}), []
    for key, (title, _) in MODELS.items():
        result, runs, answers = Result(f"{title}, batch 1"), {}, {}
        for name, make in contenders.items():
            with result.attempt(name):
                infer = partial(_infer, make(key))
                answers[name], runs[name] = infer(3), infer
        result.check_agreement(answers, tolerance=1e-4)
        take_turns(result, runs)
        results.append(result)
        yield result
    yield geometric_mean(results)


def calls():
    for key, (title, _) in MODELS.items():
        yield title, ours(key)
