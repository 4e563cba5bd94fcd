"""Other people's models: PyTorch's through `torch.compile` against Inductor, and an ONNX file against ONNX Runtime."""

import json
import tempfile
import time
from functools import partial

import numpy as np

import parigrad as pg
from benchmarks.contenders import COMPILED
from benchmarks.processes import report_of
from benchmarks.results import OURS, Result, geometric_mean
from benchmarks.rows.step import train
from benchmarks.timing import take_turns, time_each_step


def _training(name, key, device):
    from benchmarks.contenders.imported import IMPORTED, CompiledTraining

    return CompiledTraining(name, IMPORTED[key], device)


def first_step_here(name, key, device):
    training, start = _training(name, key, device), time.perf_counter()
    training.step()
    training.wait()
    print(json.dumps({"ready_at": time.time(), "seconds": time.perf_counter() - start}))


def run(device, peers):
    import torch

    from benchmarks.contenders.imported import IMPORTED

    names, steps, starts = (OURS, COMPILED) if peers else (OURS,), [], []
    for key, imported in IMPORTED.items():
        step, start = Result(f"step of {imported.title}"), Result("its first step, caches empty")
        runs, losses = {}, {}
        for name in names:
            with start.attempt(name), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
                code = f"import {__name__} as row; row.first_step_here({name!r}, {key!r}, {device!r})"
                start.figures[name] = report_of(code, caches)["seconds"]
            with step.attempt(name):
                training = _training(name, key, device)
                losses[name], runs[name] = [training.step().item() for _ in range(4)], partial(train, training)
        step.check_agreement(losses, tolerance=0.2)  # Each draws its own dropout.
        take_turns(step, runs)
        torch.compiler.reset()
        steps.append(step)
        starts.append(start)
        yield from (step, start)
    yield from map(geometric_mean, (steps, starts))


def sentences(peers, steps=200):
    """Each call has a batch size and a length of its own."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path, generator, batches = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        np.random.default_rng(0),
        [],
    )
    for batch, length in generator.integers((1, 8), (17, 129), (steps, 2)):
        ids = generator.integers(1000, 30000, (batch, length))
        mask = np.arange(length) < generator.integers(length // 2, length + 1, (batch, 1))
        batches.append({"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids})
    model, session = pg.compile(pg.from_onnx(path)), onnxruntime.InferenceSession(path)
    runs = {OURS: lambda i: model(**batches[i])[0].numpy()[0, 0].copy()}
    runs |= {"ONNX Runtime": lambda i: session.run(None, batches[i])[0][0, 0].copy()} if peers else {}
    half, whole = (
        Result("all-MiniLM-L6-v2 on 1 to 16 texts of 8 to 128 tokens"),
        Result("the whole run, with compiling"),
    )
    half.check_agreement(time_each_step(half, whole, runs, steps, max_seconds=60), tolerance=1e-4)
    whole.agrees = half.agrees
    yield from (half, whole)
