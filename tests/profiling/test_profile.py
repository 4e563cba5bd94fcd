"""`pg.profile`: counts, bytes and FLOPs against hand calculation, and the trace. No test looks at a duration."""

import gc
import itertools
import json
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from devices import require
from op_table import cases
from planning import plan_of

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import nn
from parigrad.backends import available
from parigrad.backends.base import MAX_TIMED_STEPS
from parigrad.parity import stepping
from parigrad.profiling import costs, recorder
from parigrad.runtime import loaded_executable, plan_cache


@pytest.fixture(autouse=True)
def own_plans(monkeypatch):
    """A function of another test that compiles to the same plan would lend it its lines."""
    monkeypatch.setattr(plan_cache, "_caches", {})


def arrays(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [pg.asarray(generator.standard_normal(shape).astype(dtype)) for shape in shapes]


def kernels_of(f, *args):
    with pg.profile() as profile:
        pg.eval(pg.compile(f)(*args))
    return profile.kernels


def with_op(kernels, op):
    (kernel,) = (kernel for kernel in kernels if op in kernel.ops)
    return kernel


def axpy(x, y):
    return 3 * x + y


def test_a_function_compiled_before_the_scope_is_counted_inside_it_only(device):
    f, (x, y) = pg.compile(axpy), arrays((40, 25), (40, 25))
    f(x, y)
    compiled = pg.stats(device).kernels_compiled
    with pg.profile() as profile:
        for _ in range(3):
            f(x, y)
    f(x, y)
    (kernel,) = profile.kernels
    assert (kernel.ops, kernel.shapes, kernel.calls) == (("multiply", "add"), "float32[1000]", 3)
    assert (kernel.bytes, kernel.flops) == (3 * (2 + 1) * 4000, 0)
    assert (kernel.file, kernel.line) == (__file__, axpy.__code__.co_firstlineno + 1)
    assert (kernel.device, kernel.runs_in) == (str(available(device)), "kernel")
    assert kernel.bytes_per_second * kernel.seconds == pytest.approx(kernel.bytes if kernel.seconds else 0)
    assert pg.stats(device).kernels_compiled == compiled
    with profile:
        f(x, y)
    assert profile.kernels[0].calls == 4


def test_uncompiled_lines_that_share_a_kernel_are_told_apart(device):
    (x,) = arrays((200, 200))
    pg.eval(x * x)
    with pg.profile() as profile:
        first = sys._getframe().f_lineno + 1
        pg.eval(x * x)
        for _ in range(2):
            pg.eval(x * x)
    found = {(kernel.line, kernel.calls, kernel.bytes) for kernel in profile.kernels}
    assert found == {(first, 1, 320_000), (first + 2, 2, 640_000)}


def test_a_matmul_has_its_flops_and_names_its_library(device):
    (kernel,) = kernels_of(pg.matmul, *arrays((2, 24, 32), (2, 32, 40)))
    assert (kernel.flops, kernel.bytes) == (2 * 2 * 24 * 32 * 40, 4 * 2 * (24 * 32 + 32 * 40 + 24 * 40))
    assert kernel.runs_in == ("cuBLASLt" if device == "cuda" else "kernel")
    assert kernel.shapes == "float32[2,24,32] float32[2,32,40]"


@pytest.mark.parametrize(
    ("f", "elements"),
    [
        (lambda table, rows: -table[10:13], 3 * 64 + 3 * 64),
        (lambda table, rows: table - table[:1], 100 * 64 + 100 * 64),
        (lambda table, rows: table.sum(axis=1), 100 * 64 + 100),
        (lambda table, rows: pg.broadcast_to(rows, (7, 64)) + 1, 64 + 7 * 64),
    ],
    ids=["slice", "read twice", "reduction", "broadcast"],
)
def test_bytes_are_those_read_once_and_written(f, elements):
    with require("cpu"):
        (kernel,) = kernels_of(f, *arrays((100, 64), (64,)))
    assert kernel.bytes == 4 * elements


def test_a_gather_and_an_update_in_place_count_only_their_rows():
    def store(new, rows):
        table[rows] = new

    with require("cpu"):
        (table, new), rows = arrays((5000, 64), (3, 64)), pg.asarray(np.array([5, 1, 7], np.int32))
        gather = with_op(kernels_of(lambda rows: table[rows], rows), "take")
        scatter = with_op(kernels_of(store, new, rows), "scatter")
    for kernel in (gather, scatter):
        assert 0 < kernel.bytes - 2 * 3 * 64 * 4 <= 3 * 8  # And the indices.


@pytest.mark.parametrize(("options", "pairs"), [({}, 32 * 32), ({"causal": True}, 32 * 33 // 2)])
def test_attention_counts_the_pairs_that_it_may_see(options, pairs):
    def loss(q, k, v):
        return F.attention(q, k, v, **options).sum()

    with require("cpu"):
        kernels = kernels_of(pg.grad(loss), *arrays(*[(2, 32, 3, 16)] * 3))
    product = 2 * (2 * 3 * pairs) * 16
    assert with_op(kernels, "attention").flops == 2 * product
    assert with_op(kernels, "attention_backward").flops == 5 * product


def test_decoding_convolution_and_quantized_products_have_their_flops():
    with require("cpu"):
        decoding = kernels_of(lambda q, k: F.attention(q, k, k, causal=True), *arrays((1, 1, 4, 16), (1, 64, 2, 16)))
        convolution = kernels_of(F.conv2d, *arrays((2, 8, 10, 10), (16, 8, 3, 3)))
        x, weights = arrays((2, 64), (48, 64))
        packed = pg.quantize(weights, "q8_0")
        pg.eval(F.linear(x, packed))
        quantized = kernels_of(lambda x: F.linear(x, packed), x)
    assert with_op(decoding, "attention").flops == 2 * 2 * 4 * 64 * 16
    assert with_op(convolution, "convolution").flops == 2 * (2 * 16 * 8 * 8) * (8 * 3 * 3)
    assert with_op(quantized, "quantized_matmul").flops == 2 * 2 * 64 * 48


def test_each_round_of_a_loop_is_a_call(device):
    rounds = MAX_TIMED_STEPS + 7
    f = pg.compile(lambda first, xs: pg.scan(lambda carry, x: (pg.maximum(carry, x), None), first, xs)[0])
    first, xs = arrays((8,), (rounds, 8))
    launched = pg.stats(device).kernels_launched
    with pg.profile() as profile:
        result = f(first, xs)
    assert sum(kernel.calls for kernel in profile.kernels) == pg.stats(device).kernels_launched - launched
    assert any(kernel.calls == rounds and "maximum" in kernel.ops for kernel in profile.kernels)
    np.testing.assert_array_equal(result.numpy(), np.maximum(first.numpy(), xs.numpy().max(0)))


def test_a_step_on_the_host_is_listed_between_its_kernels(device):
    (x,) = arrays((6, 6))
    with pg.profile() as profile:
        result = (pg.linalg.inv(-x) * 2).numpy()
    (host,) = (kernel for kernel in profile.kernels if kernel.runs_in == "host")
    assert host.calls == 1 and host.name.startswith("host: ") and len(profile.kernels) >= 3
    np.testing.assert_array_equal(result, (pg.linalg.inv(-x) * 2).numpy())


def test_training_under_a_profile_ends_in_the_same_bits(device):
    def train(profiled_steps):
        pg.random.seed(0)
        model, (x, y), profile = nn.Linear(8, 8), arrays((16, 8), (16, 8)), pg.profile()
        trainer = pg.Trainer(model, lambda model, x, y: F.mse_loss(F.dropout(model(x), 0.5), y), lr=0.1)
        for step in range(5):
            if step in profiled_steps:
                with profile:
                    trainer.step(x, y)
            else:
                trainer.step(x, y)
        assert sum(kernel.flops for kernel in profile.kernels) == len(profiled_steps) * 2 * (2 * 16 * 8 * 8)
        return [array.numpy().tobytes() for array in (model.weight, model.bias, pg.random.uniform((2,)))]

    assert train(()) == train((0, 2, 3))


def test_a_bad_index_is_still_reported_and_an_error_ends_the_scope(device):
    (x,) = arrays((4,))
    with pytest.raises(pg.IndexingError), pg.profile() as profile:
        x[pg.asarray([9])].numpy()
    assert profile.kernels and loaded_executable.watchers == []


def test_work_that_is_left_running_by_any_thread_is_waited_for(device):
    (x,) = arrays((200, 200))
    with pg.profile() as profile:
        threads = [threading.Thread(target=lambda: [pg.async_eval(x * x) for _ in range(20)]) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [kernel.calls for kernel in profile.kernels] == [40]


def test_a_second_open_profile_is_refused():
    with pg.profile(), pytest.raises(pg.StateError, match="another profile is open"), pg.profile():
        pass
    assert loaded_executable.watchers == []


def test_the_table_is_in_order_of_time_and_sums_up_the_rest(device):
    with pg.profile() as profile:
        assert "pg.eval" in str(profile)
        x, y = arrays((200, 200), (200, 200))
        pg.eval(x * x)
        pg.eval(x * x)
        pg.eval(y * y)
    title, heading, *rows = str(profile).splitlines()
    assert title.startswith("3 calls of 3 kernels took ") and title.endswith(f" on {available(device)}")
    assert heading.split() == ["time", "share", "calls", "each", "GB/s", "GFLOP/s", "line", "ops", "shapes"]
    by_time = sorted(profile.kernels, key=lambda kernel: -kernel.seconds)
    assert [row.split()[-3:] for row in rows] == [
        [f"test_profile.py:{kernel.line}", "multiply", "float32[40000]"] for kernel in by_time
    ]
    assert profile.table(rows=1).splitlines()[3].split()[3:] == ["2", "2", "more", "kernels"]
    with pytest.raises(pg.ArgumentError, match="rows"):
        profile.table(-1)


def slices_in(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_the_trace_has_a_slice_for_each_call_in_order_on_a_named_track(device, tmp_path):
    f, (a, b) = pg.compile(lambda a, b: (a @ b).max(axis=-1)), arrays((2, 24, 32), (2, 32, 40))
    with pg.profile() as profile:
        for _ in range(3):
            f(a, b)
    profile.write_trace(path := tmp_path / "new" / "trace.json")
    slices = slices_in(path)
    assert [event["name"].split()[-1] for event in slices] == ["matmul", "max"] * 3
    assert slices[0]["ts"] == 0 and all(event["dur"] >= 0 for event in slices)
    assert all(one["ts"] + one["dur"] < other["ts"] for one, other in itertools.pairwise(slices))
    assert sum(event["dur"] for event in slices) == pytest.approx(1e6 * sum(x.seconds for x in profile.kernels))
    assert slices[0]["args"]["flops"] == 2 * 2 * 24 * 32 * 40 and slices[0]["args"]["line"].startswith(__file__)
    (track,) = (event for event in json.loads(path.read_text())["traceEvents"] if event["name"] == "thread_name")
    assert track["args"] == {"name": str(available(device))}
    assert {(event["pid"], event["tid"]) for event in slices} == {(track["pid"], track["tid"])}
    with pytest.raises(pg.FileError, match="cannot write"):
        profile.write_trace(tmp_path)


def test_memory_is_bounded_and_the_totals_stay_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_LAUNCHES", 5)
    monkeypatch.setattr(recorder, "MAX_KERNELS", 2)
    with require("cpu"), pg.profile() as profile:
        for size in (1, 2, 3, 4):
            f, (x,) = pg.compile(pg.negative), arrays((size,))
            for _ in range(3):
                f(x)
    found = {(kernel.name, kernel.calls, kernel.bytes) for kernel in profile.kernels}
    assert found == {("negative", 3, 24), ("negative", 3, 48), ("others", 6, 72 + 96)}
    profile.write_trace(path := tmp_path / "trace.json")
    assert [event["args"]["bytes"] for event in slices_in(path)] == [24, 24, 32, 32, 32]
    assert json.loads(path.read_text())["otherData"] == {"launches_left_out": 7}


def test_a_profile_keeps_no_array_or_program_alive(device):
    f = pg.compile(axpy)
    pg.eval(f(*arrays((40, 25), (40, 25))))
    gc.collect()
    before = pg.stats(device).live_bytes
    with pg.profile() as profile:
        f(*arrays((40, 25), (40, 25)))
    programs = list(map(weakref.ref, profile._recorder._timed))
    assert profile.kernels and pg.stats(device).live_bytes == before
    del f
    gc.collect()
    assert [each() for each in programs] == [None]


def test_webgpu_without_timestamps_falls_back_to_the_clock_of_the_host():
    script = """
import parigrad as pg
x = pg.asarray([1.0, 2.0])
with pg.profile() as profile:
    assert (x * x).tolist() == [1, 4]
assert [(kernel.calls, kernel.bytes) for kernel in profile.kernels] == [(1, 16)], profile
"""
    with require("webgpu"):
        environment = os.environ | {"PARIGRAD_DEVICE": "webgpu", "PARIGRAD_WEBGPU_WITHOUT": "timestamps"}
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_the_kernel_that_holds_a_cuda_stream_compiles():
    pytest.importorskip("cuda.bindings")
    from parigrad.backends.cuda import compiler, stopwatch

    assert b"gate" in compiler.compile_source(stopwatch._GATE, "sm_90")


def test_the_kernels_of_every_op_have_costs_within_the_memory_that_they_are_given(device):
    for case in cases(lambda case: case.number == 0 and case.dtype is case.op.dtypes[0]):
        inputs = [pg.asarray(values) for values in case.inputs()]
        plan = plan_of(case.apply, *inputs)
        for step in stepping.kernels_of(plan.steps):
            given = sum(region.nbytes for regions in step.arguments for region in regions)
            assert 0 < costs.moved_bytes(step) <= given and costs.flops(step) >= 0, case
