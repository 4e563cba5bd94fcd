"""The webgpu back end without each optional feature, within small limits, and where WGSL allows wrong numbers."""

import dataclasses
import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from devices import require
from op_table import FULL
from run_time_sizes import Sized

import parigrad as pg
import parigrad.nn.functional as F
from parigrad import backends
from parigrad.backends import webgpu
from parigrad.backends.webgpu import backend as webgpu_backend
from parigrad.backends.webgpu.printer import print_kernel
from parigrad.cli.self_test import wrong_results
from parigrad.core.devices import as_device
from parigrad.library.impl import build_kernel
from parigrad.models.gpt import GPT, GPTConfig, next_token_loss
from parigrad.runtime import plan_cache
from parigrad.runtime.lock import lock

TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def on_webgpu():
    with require("webgpu"):
        yield


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True, timeout=1500
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize(
    ("feature", "affected"),
    [
        ("float16", "-float16"),
        ("int64", "int64 or take or scatter"),
        ("subgroups", "sum or max or norm or scatter or attention-1"),
    ],
)
def test_op_table_passes_without_an_optional_feature(feature, affected):
    chosen = ["-k", f"(test_matches_reference{' or test_reads_any_layout' * FULL}) and ({affected})"]
    output = python(
        *("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", str(TESTS / "ops/test_op_table.py"), *chosen),
        PARIGRAD_TEST_DEVICES="webgpu",
        PARIGRAD_WEBGPU_WITHOUT=feature,
        PARIGRAD_TEST_SHARE="0.3",
    )
    assert " passed" in output and "skipped" not in output


def test_an_unknown_feature_is_named(monkeypatch):
    monkeypatch.setenv("PARIGRAD_WEBGPU_WITHOUT", "int128")
    with pytest.raises(pg.DeviceError, match="int128"):
        webgpu_backend.abilities(webgpu.adapters()[0])


def test_a_software_adapter_is_never_the_default():
    script = "import parigrad as pg; print(pg.ones(1).device, *pg.devices())"
    default, *listed = python("-c", script, PARIGRAD_DEVICE="").split()
    software = [name for name in listed if name.startswith("webgpu") and webgpu.is_software(as_device(name))]
    assert default == listed[0] and default not in software
    assert all(listed.index(name) > listed.index("cpu") for name in software)


def test_vulkan_names_a_webgpu_device_on_vulkan():
    with require("vulkan"):
        x = pg.ones(2)
    assert x.device == "vulkan" and x.device.kind == "webgpu"
    assert webgpu.adapters()[x.device.ordinal].info["backend_type"] == "Vulkan"


def test_division_and_square_root_are_correctly_rounded():
    generator = np.random.default_rng(0)
    a, b = (np.exp2(generator.uniform(-60, 60, 1 << 18)).astype(np.float32) for _ in range(2))
    np.testing.assert_array_equal(pg.asarray(a) / pg.asarray(-b), a / -b)
    np.testing.assert_array_equal(pg.sqrt(pg.asarray(a)), np.sqrt(a))


def test_the_driver_cannot_regroup_a_chain():
    a, b = pg.asarray([1.0, 3.0]), pg.asarray([1e8, 2.0**25])
    assert ((a + b) - b).tolist() == [0, 4]


def test_the_driver_cannot_simplify_away_an_infinity_or_a_sign():
    x = pg.asarray([np.inf, -1.0, -0.0])
    found = pg.compile(lambda x: pg.stack([x * 0.0, x - x, x + 0.0]))(x).numpy()
    np.testing.assert_array_equal(found, [[np.nan, 0, 0], [np.nan, 0, 0], [np.inf, -1, 0]])
    assert np.signbit(found[:, 1:]).tolist() == [[True, True], [False, False], [True, False]]


def test_long_loops_are_not_cut_short():
    count = 140_000
    ones = pg.ones((2, count)) + pg.zeros((2, count))
    assert (ones @ ones.T).tolist() == [[count] * 2] * 2
    assert pg.scatter_add(pg.zeros(3), pg.zeros(count, pg.int64), ones[0]).tolist() == [count, 0, 0]


def test_division_in_pairs_of_words_is_exact_even_in_a_long_reduction():
    script = """
import numpy as np, parigrad as pg
rng = np.random.default_rng(0)
digits = np.array([0, 1, 0x7FFF, 0x8000, 0xFFFE, 0xFFFF], np.uint16)
edges = rng.choice(digits, (2, 1 << 20)).view(np.uint64)
spread = rng.integers(0, 2**64, edges.shape, np.uint64) >> rng.integers(0, 64, edges.shape, np.uint64)
a, b = np.hstack([edges, spread])
b = np.maximum(b, 1)
assert np.array_equal(pg.asarray(a) // pg.asarray(b), a // b)
x, kept = rng.integers(2**40, 2**62, (4096, 1)) + np.arange(4096), rng.random((4096, 4096), np.float32) < 0.5
assert np.array_equal(pg.where(pg.asarray(kept), pg.asarray(x) % 7, 0).sum(0), (x % 7 * kept).sum(0))
"""
    python("-c", script, PARIGRAD_DEVICE="webgpu", PARIGRAD_WEBGPU_WITHOUT="int64")


def test_an_array_may_be_larger_than_one_binding():
    count = min(backends.backend_for(pg.ones(1).device).abilities.binding_bytes, 1 << 27) // 4 + 1001
    x = pg.arange(count, dtype=pg.int32)
    pg.eval(x)
    y = pg.flip(x) + x * 2
    np.testing.assert_array_equal(y, np.arange(count, dtype=np.int32) + np.int32(count - 1))
    assert y[pg.asarray([0, count - 1])].tolist() == [count - 1, 2 * count - 2]


def test_an_array_beyond_one_buffer_names_that_limit(monkeypatch):
    monkeypatch.setattr(backends.backend_for(pg.ones(1).device), "_largest_buffer", 1 << 20)
    with pytest.raises(MemoryError, match="in one buffer, and this adapter allows 1,048,576 bytes"):
        pg.eval(pg.ones(7_654_321))


@pytest.fixture
def small_adapter(monkeypatch):
    """The same adapter under another name, with the least limits that WebGPU allows, and tiny bindings and grids."""
    real, device = pg.ones(1).device, as_device("webgpu:99")
    adapter = webgpu.adapters()[real.ordinal]
    limits = webgpu_backend.abilities(adapter)._replace(
        bindings=12, binding_bytes=1 << 16, shared_bytes=1 << 14, grid=7
    )
    monkeypatch.setattr(webgpu_backend, "abilities", lambda adapter: limits)
    if device not in backends._loaded:
        backends._loaded[device] = webgpu_backend.WebGpuBackend(device, adapter)
    return device


def test_training_within_small_limits_matches_the_cpu(small_adapter):
    def losses(device):
        with pg.default_device(device):
            pg.random.seed(0)
            trainer = pg.Trainer(GPT(GPTConfig(layers=1, width=48, heads=2, context=32)), next_token_loss)
            tokens = pg.random.randint((3, 33), 0, 256)
            return [trainer.step(tokens[:, :-1], tokens[:, 1:]).loss for _ in range(3)]

    assert losses(small_adapter) == pytest.approx(losses("cpu"), abs=1e-4)
    assert pg.stats(small_adapter).host_fallbacks == 0


def scaled_and_summed(x):
    return x * x.shape[0] + x[-1, -1], (x * x).sum(1)


def test_run_time_sizes_outgrow_a_binding_and_a_row_of_the_grid(small_adapter):
    Sized(scaled_and_summed, lambda rows: [(rows, 24)], small_adapter).check((40,), (650,), (700,), (1500,), (41,))


def test_a_new_size_needs_no_kernel_and_keeps_the_bind_groups_of_buffers_that_stay(monkeypatch):
    harness = Sized(lambda x, w: (x @ w + x.shape[0]) @ w, lambda rows: [(rows, 24), (24, 24)], pg.ones(1).device)
    x, w = (np.arange(rows * 24, dtype=np.float32).reshape(rows, 24) % 7 for rows in (300, 24))
    pg.eval(arrays := [pg.asarray(x), pg.asarray(w)])
    memory, made, create = harness.executable((300,)).reserve(), [], harness.backend._wgpu.create_bind_group
    monkeypatch.setattr(harness.backend._wgpu, "create_bind_group", lambda **given: made.append(1) or create(**given))
    counts = set()
    for rows in (300, 290, 299, 131):
        executable = harness.executable((rows,))
        with lock:
            (result,) = executable.run([each._node.buffer for each in arrays], list(memory), "wait")
            values = harness.backend.read(result, 0, executable.plan.outputs[0])
        np.testing.assert_array_equal(values, (x[:rows] @ w + rows) @ w)
        counts.add((len(made), pg.stats().kernels_compiled))
    assert len(counts) == 1


@pytest.mark.parametrize("subgroups", ["num_subgroups", "num_subgroups + 1u"], ids=["full", "ragged"])
def test_kernels_assume_nothing_of_which_threads_share_a_subgroup(monkeypatch, subgroups):
    def scrambled(kernel, *rest):
        """As on a driver that deals the threads out in another order, or does not fill its subgroups."""
        source = print_kernel(kernel, *rest)
        source = source.replace("index) local:", "index) dealt:").replace(") subgroups:", ") num_subgroups:")
        start = f"let local = (dealt * 5u + 3u) % {kernel.threads}u;" if kernel.threads % 5 else "let local = dealt;"
        start += f" let subgroups = {subgroups};" * ("num_subgroups" in source)
        return re.sub(r"_kernel\(.*\{", lambda entry: f"{entry[0]} {start}", source)

    monkeypatch.setattr(webgpu_backend, "print_kernel", scrambled)
    monkeypatch.setattr(backends.backend_for(pg.ones(1).device), "_pipelines", {})
    monkeypatch.setattr(plan_cache, "_caches", {})
    before = pg.stats().kernels_compiled
    assert wrong_results("webgpu") == [] and pg.stats().kernels_compiled > before


@pytest.mark.parametrize("how", ["backend._wgpu.destroy()", "lib.wgpuDeviceDestroy(backend._wgpu._internal)"])
def test_every_use_of_a_lost_device_says_so(how):
    script = f"""
import numpy as np, parigrad as pg
from parigrad.backends import backend_for
from wgpu.backends.wgpu_native._ffi import lib
x, twice = pg.asarray(np.ones(5, np.float32)), pg.compile(lambda x: x * 2)
twice(x).numpy()
unread, backend = twice(x), backend_for(x.device)
{how}
uploads = [lambda n=n: pg.asarray(np.ones(n, np.float32)) for n in (5, 1 << 20)]
for use in lambda: unread, lambda: x, lambda: twice(x), lambda: pg.sin(x), *uploads:
    try:
        print(use().numpy())
    except pg.DeviceError as error:
        print(error)
print(pg.ones(3, device="cpu").sum().item())
"""
    *errors, last = python("-c", script, PARIGRAD_DEVICE="webgpu").splitlines()
    assert len(errors) == 6 and all("the device was lost" in error for error in errors) and last == "3.0"


def test_a_kernel_that_overfills_workgroup_memory_is_refused(small_adapter, monkeypatch):
    def with_too_much_memory(spec, target):
        return build_kernel(spec, dataclasses.replace(target, hardware=target.gpu._replace(shared_bytes=1 << 20)))

    monkeypatch.setattr(webgpu_backend, "build_kernel", with_too_much_memory)
    q = pg.ones((1, 128, 1, 32), device=small_adapter)
    with pytest.raises(pg.DeviceError, match="bytes of workgroup memory"):
        pg.eval(F.attention(q, q, q))


def test_many_operands_are_spread_over_kernels(small_adapter):
    parts = [pg.asarray(np.full(5, number, np.float32), device=small_adapter) for number in range(40)]
    assert sum(parts).tolist() == [780] * 5
    assert pg.concat(parts).tolist() == np.repeat(np.arange(40), 5).tolist()


def test_float64_arithmetic_runs_on_the_host_and_is_counted():
    x = pg.asarray(np.array([1 + 2.0**-40, 3.0]))
    before = pg.stats().host_fallbacks
    assert pg.concat([x[::-1], x]).tolist() == [3, 1 + 2.0**-40, 1 + 2.0**-40, 3]
    assert pg.stats().host_fallbacks == before
    assert (x * 2).sum().item() == 8 + 2.0**-39
    assert pg.stats().host_fallbacks == before + 2


def test_buffers_that_die_in_a_cycle_can_be_reused():
    cycle = [pg.asarray(np.ones(12345, np.float32))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert pg.asarray(np.ones(12345, np.float32)).sum().item() == 12345


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_gets_an_error_and_no_hang():
    script = """
import os, parigrad as pg
pg.ones(3, device="webgpu").sum().item()
if os.fork() == 0:
    try:
        pg.ones(3, device="webgpu").sum().item()
    except pg.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "forked child" in python("-c", script)


def test_the_main_job_has_no_host_fallback_and_matches_the_cpu(tmp_path):
    sizes = [] if FULL else ["--layers", "1", "--width", "32", "--context", "32", "--batch", "4"]
    (tmp_path / "text.txt").write_text(Path(json.decoder.__file__).read_text())
    script = """
import atexit, sys, parigrad as pg
from parigrad.cli.main import main
atexit.register(lambda: print('{"fallbacks": %d}' % pg.stats(sys.argv[-1]).host_fallbacks))
main()
"""

    def run(device):
        flags = ["--steps", "20", "--json", "--out", str(tmp_path / device), *sizes, "--device", device]
        return [
            json.loads(line) for line in python("-c", script, "train", str(tmp_path / "text.txt"), *flags).splitlines()
        ]

    found, expected = run("webgpu"), run("cpu")
    assert [line["loss"] for line in found[:20]] == pytest.approx([line["loss"] for line in expected[:20]], abs=1e-3)
    assert found[-1] == {"fallbacks": 0}
