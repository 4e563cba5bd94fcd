"""The IR's verifier refuses each kind of malformed kernel. Every kernel that the other tests build passes it."""

import pytest

import parigrad as pg
from parigrad.ir.instructions import INSTRUCTIONS
from parigrad.ir.interpreter import machine
from parigrad.ir.kernel import Builder, Memory
from parigrad.ir.verifier import MalformedKernelError, verify_kernel


def stored_after_its_loop(builder, memory, x):
    with builder.loop(0, 4) as counter:
        inner = builder.load(memory, counter)
    builder.store(memory, 0, inner)


def counter_after_its_loop(builder, memory, x):
    with builder.loop(0, 4) as counter:
        builder.store(memory, counter, x)
    builder.store(memory, counter, x)


FAULTS = [
    (lambda builder, memory, x: builder.apply("cube", x), "is no op"),
    (lambda builder, memory, x: builder.emit("barrier"), "is no op of a cpu kernel"),
    (lambda builder, memory, x: x & x, "cannot give float32x1"),
    (lambda builder, memory, x: builder.apply("sqrt", x, x), "cannot give"),
    (lambda builder, memory, x: x.select(x, x), "cannot give"),
    (lambda builder, memory, x: x.shuffle([0, 1]), "cannot give"),
    (lambda builder, memory, x: x.bitcast(pg.int64), "cannot give"),
    (lambda builder, memory, x: x.set(x), "cannot give"),
    (lambda builder, memory, x: builder.load(memory, x), "cannot give"),
    (lambda builder, memory, x: x.convert(pg.bfloat16), "only as bits"),
    (lambda builder, memory, x: builder.load(Memory(pg.float32, 1), 0), "has not declared"),
    (lambda builder, memory, x: builder.load(Memory(pg.float32, 0, True, 64), 0), "has not declared"),
    (stored_after_its_loop, "not made before it"),
    (counter_after_its_loop, "not made before it"),
]


@pytest.mark.parametrize(("spoil", "message"), FAULTS)
def test_a_malformed_kernel_is_refused(spoil, message):
    builder = Builder(pg.int64)
    memory = builder.argument(pg.float32)
    builder.store(memory, 0, (x := builder.load(memory, 0)) + 1)
    verify_kernel(builder.finish("sound", 1), on_gpu=False)
    spoil(builder, memory, x)
    with pytest.raises(MalformedKernelError, match=message):
        verify_kernel(builder.finish("spoilt", 1), on_gpu=False)


def test_the_interpreter_runs_exactly_the_ops_of_gpu_kernels():
    handled = {name.removeprefix("_do_") for name in vars(machine.KernelInterpreter) if name.startswith("_do_")}
    assert handled | set(machine._UFUNCS) == {name for name, op in INSTRUCTIONS.items() if op.only_on != "cpu"}
