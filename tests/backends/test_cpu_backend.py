"""The cpu back end at other vector widths and thread counts, and for other platforms."""

import os
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from op_table import FULL
from planning import plan_for, plan_of

import parigrad as pg
from parigrad import optim
from parigrad.backends.cpu.jit import emit_object, target_machine
from parigrad.backends.cpu.pool import pool_source
from parigrad.backends.cpu.printer import print_module
from parigrad.backends.cpu.target import make_target
from parigrad.core import host
from parigrad.library.impl import build_kernel
from parigrad.models.gpt import GPT, GPTConfig, next_token_loss

TRAIN = """
import hashlib, time
import numpy as np
import parigrad as pg
from parigrad.models.gpt import GPT, GPTConfig, next_token_loss

pg.random.seed(0)
model = GPT(GPTConfig(layers=1, width=72, heads=3, context=50))
optimizer = pg.optim.AdamW(model.parameters())

@pg.compile
def step(tokens):
    loss, grads = pg.value_and_grad(next_token_loss)(model, tokens[:, :-1], tokens[:, 1:])
    optimizer.step(pg.optim.clip_grad_norm(grads, 1.0)[0])

for number in range(6):
    step(pg.random.randint((13, 51), 0, 256))
    time.sleep(0.02 * (number % 2))  # So that workers fall asleep, and have to be woken.
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in model.parameters().values())).hexdigest())
"""


def python(*arguments, **environment):
    settings = {"PARIGRAD_DEVICE": "cpu", "PARIGRAD_TEST_DEVICES": "cpu", **environment}
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True, timeout=1200
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def require_vectors(name):
    if name not in host.instruction_sets():
        pytest.skip(f"this processor has no {name} vectors")


@pytest.fixture(scope="module")
def trained_weights():
    return python("-c", TRAIN)


@pytest.mark.parametrize("threads", ["1", "3", "7"])
def test_training_gives_the_same_bits_at_any_thread_count(threads, trained_weights):
    assert python("-c", TRAIN, PARIGRAD_NUM_THREADS=threads) == trained_weights


@pytest.mark.parametrize("vectors", ["256", "128", "sse2"])
def test_training_gives_the_same_bits_at_any_vector_width(vectors, trained_weights):
    require_vectors(vectors)
    assert python("-c", TRAIN, PARIGRAD_CPU_VECTORS=vectors) == trained_weights


PACKED_PRODUCTS = """
import hashlib, sys
import numpy as np
import parigrad as pg
import parigrad.nn.functional as F
sys.path.insert(0, sys.argv[1])
from gguf_files import FORMATS, random_blocks

for format in FORMATS:
    for rows, outputs in (1, 8), (2, 7), (5, 3):
        x = pg.asarray(np.random.default_rng(rows).normal(size=(rows, 512)), pg.float32)
        with pg.matmul_precision("int8"):
            result = np.asarray(F.linear(x, pg.Quantized(random_blocks(outputs, 512, format), format)))
        assert np.isfinite(result).all()
        print(format, rows, hashlib.sha256(result.tobytes()).hexdigest())
"""


def test_packed_columns_that_share_a_vector_keep_their_bits():
    require_vectors("512")
    command = "-c", PACKED_PRODUCTS, str(Path(__file__).parents[1] / "helpers")
    assert python(*command, PARIGRAD_CPU_VECTORS="512") == python(*command, PARIGRAD_CPU_VECTORS="256")


@pytest.mark.parametrize("vectors", ["256", "128", *["sse2"] * FULL])
def test_op_table_and_random_programs_pass_with_narrower_vectors(vectors):
    require_vectors(vectors)
    files = [
        str(Path(__file__).parents[1] / name) for name in ("ops/test_op_table.py", "compiler/test_random_programs.py")
    ]
    if int(vectors.replace("sse2", "0")) == 32 * host.instruction_set().lanes:
        pytest.skip("the other tests run at this width")
    # Forward and second derivatives and batching rules bring no kinds of kernel of their own.
    chosen = "test_matches_reference or tuned_derivative or fused_program" + " or any_layout" * FULL
    command = "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files, "-k", chosen
    assert " passed" in python(*command, PARIGRAD_CPU_VECTORS=vectors, PARIGRAD_TEST_SHARE="0.25")


@pytest.mark.parametrize(
    ("name", "value"), [("PARIGRAD_CPU_VECTORS", "1024"), ("PARIGRAD_NUM_THREADS", "0"), ("PARIGRAD_CPU_DOTS", "all")]
)
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(pg.DeviceError, match=f"{name}={value}"):
        host.bfloat16_dots(host.instruction_set()), host.thread_count()


PLATFORMS = [
    (host.InstructionSet("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32), b"\x7fELF"),
    (host.InstructionSet("arm64-apple-darwin", "apple-m1", "", 4, 32), b"\xcf\xfa\xed\xfe"),
    (host.InstructionSet("x86_64-pc-windows-msvc", "x86-64-v3", "", 8, 16), (b"\x64\x86", b"\x7fELF")),
]


@pytest.mark.parametrize(("isa", "magic"), PLATFORMS, ids=lambda value: getattr(value, "triple", ""))
def test_pool_and_training_step_compile_for_other_platforms(isa, magic):
    with pg.default_device("cpu"):
        model, tokens = GPT(GPTConfig(layers=1)), pg.zeros((2, 128), pg.int64)
        optimizer = optim.AdamW(model.parameters())
        with pg.autocast(pg.bfloat16):
            plan = plan_of(lambda: optimizer.step(pg.grad(next_token_loss)(model, tokens, tokens)))
    target = make_target(isa, threads=4)
    kernels = {
        f"k{number}": build_kernel(spec, target) for number, spec in enumerate({step.spec for step in plan.steps})
    }
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for source in (pool_source(isa), print_module(kernels, 32 * isa.lanes)):
        assert emit_object(target_machine(isa), source).startswith(magic)


def test_large_frames_probe_the_stack_on_windows():
    """Windows grows a stack one guard page at a time, so a frame that skips a page crashes."""
    x, isa = pg.zeros((300, 4096), pg.float64, device="cpu"), PLATFORMS[-1][0]
    target = make_target(isa, threads=4)
    steps = plan_for("cpu", lambda: pg.tan(x) ** x).steps
    source = print_module({f"k{n}": build_kernel(step.spec, target) for n, step in enumerate(steps)}, 32 * isa.lanes)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    (module := llvm.parse_assembly(source)).triple = isa.triple
    assembly = target_machine(isa).emit_assembly(module)
    assert "movabsq\t$__chkstk" in assembly  # By its whole address, since the system's code may lie far away.
    assert all(int(nbytes) < 4096 for nbytes in re.findall(r"subq\t\$(\d+), %rsp", assembly))
