"""Matmul on bfloat16 dot instructions. The interpreter runs both kinds, and the processor those that it has."""

import exact_mode
import llvmlite.binding as llvm
import numpy as np
import pytest
from planning import plan_of
from run_time_sizes import Sized

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.backends.cpu.jit import target_machine
from parigrad.backends.cpu.printer import print_module
from parigrad.backends.cpu.target import make_target
from parigrad.core import host
from parigrad.ir.interpreter.processor import CpuInterpreter
from parigrad.library.impl import build_kernel

pytestmark = pytest.mark.usefixtures("on_cpu")

XEON = host.InstructionSet("x86_64-unknown-linux-gnu", "sapphirerapids", "", 16, 32)
LAYOUTS = {
    "plain": (lambda a, b: a @ b, lambda m, k, n: [(m, k), (k, n)]),
    "right transposed": (lambda a, b: a @ b.T, lambda m, k, n: [(m, k), (n, k)]),
    "left transposed": (lambda a, b: a.T @ b, lambda m, k, n: [(k, m), (k, n)]),
    "strided": (lambda a, b: a[:, ::2] @ b[::-1, ::3], lambda m, k, n: [(m, 2 * k), (k, 3 * n)]),
}


@pytest.fixture(params=["avx512", "amx"])
def dots(request, monkeypatch):
    monkeypatch.setenv("PARIGRAD_CPU_DOTS", request.param)
    try:
        host.bfloat16_dots(host.instruction_set())
    except pg.DeviceError:
        pytest.skip(f"this machine has no {request.param} dot instructions")
    with using(request.param):
        yield request.param


def using(dots, threads=3):
    return exact_mode.altered_cpu(target=make_target(host.instruction_set(), threads, dots), _kernels={})


def drawn(shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(pg.bfloat16) for shape in shapes]


def whole_numbers(shapes):
    """Their sums are exact in any order, so a product that is lost or misplaced shows."""
    return [np.rint(2 * x.astype(np.float32)).astype(pg.bfloat16) for x in drawn(shapes)]


def in_float64(f, arrays):
    return f(*(x.astype(np.float64) for x in arrays)).astype(pg.bfloat16)


def kernel_for(dots, f, arrays):
    (step,) = plan_of(f, *map(pg.asarray, arrays)).steps
    return build_kernel(step.spec, make_target(XEON, 3, dots))


@pytest.mark.parametrize("extents", [(17, 3, 13), (64, 64, 96), (37, 531, 45)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["avx512", "amx"])
def test_the_kernels_stay_in_bounds_and_multiply_rightly_in_the_interpreter(kind, layout, extents):
    f, shapes = LAYOUTS[layout]
    arrays = whole_numbers(shapes(*extents))
    result = np.zeros(extents[::2], pg.bfloat16)
    CpuInterpreter(kernel_for(kind, f, arrays), [x.reshape(-1).view(np.uint8) for x in (*arrays, result)]).run()
    np.testing.assert_array_equal(result, in_float64(f, arrays))


@pytest.mark.parametrize(("kind", "instruction"), [("avx512", "vdpbf16ps"), ("amx", "tdpbf16ps")])
def test_llvm_compiles_them_and_exact_mode_does_without(kind, instruction):
    def assembly(f):
        kernel = kernel_for(kind, f, drawn([(40, 600), (600, 50)]))
        return target_machine(XEON).emit_assembly(llvm.parse_assembly(print_module({"product": kernel}, 512)))

    def exact(a, b):
        with pg.exact():
            return a @ b

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    assert instruction in assembly(pg.matmul) and "dpbf16ps" not in assembly(exact)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_are_right_in_every_layout(dots, layout):
    f, shapes = LAYOUTS[layout]
    for extents in [(17, 1, 13), (131, 701, 150), (1100, 1056, 544), (24, 13000, 40)]:
        arrays = whole_numbers(shapes(*extents))
        np.testing.assert_array_equal(pg.compile(f)(*map(pg.asarray, arrays)).numpy(), in_float64(f, arrays))


def test_the_checker_passes_epilogues_batches_and_gathered_products(dots):
    def products(a, b, bias):
        return pg.tanh(a @ b + bias), pg.gather_mm(a, b, None, pg.asarray([2, 0, 0])), a[..., :2] @ b[:, :2]

    assert pg.check(products, *map(pg.asarray, drawn([(3, 45, 70), (3, 70, 50), (50,)]))).ok


@pytest.mark.parametrize("layout", list(LAYOUTS)[:3])
def test_run_time_sizes_give_the_bits_of_fixed_ones(dots, layout):
    f, shapes = LAYOUTS[layout]
    harness = Sized(f, lambda *extents: [(shape, pg.bfloat16) for shape in shapes(*extents)])
    harness.check((40, 50, 70), (17, 601, 133), (129, 37, 530), (600, 1100, 64))
    assert harness.loads == 1 and not harness.pins, harness.report()


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_and_its_gradients_are_right_at_fixed_and_run_time_sizes(dots, stride):
    def products(x, weight):
        result, pullback = pg.vjp(lambda *operands: F.conv2d(*operands, stride=stride, padding=1), x, weight)
        return result, *pullback(pg.sign(result))

    def shapes(batch, side):
        return [(batch, 59, side, side + 2), (35, 59, 3, 3)]

    arrays = [pg.asarray(x) for x in whole_numbers(shapes(3, 13))]
    with using("none"):
        expected = [x.numpy() for x in pg.compile(products)(*arrays)]
    exact_mode.assert_same_bits([x.numpy() for x in pg.compile(products)(*arrays)], expected)
    Sized(products, lambda *sizes: [(shape, pg.bfloat16) for shape in shapes(*sizes)]).check((3, 13))


def test_threads_change_no_bits_and_neither_does_avx512(dots):
    a, b = drawn([(200, 1301), (1301, 170)])
    found = (pg.asarray(a) @ pg.asarray(b)).numpy()
    with using("none" if dots == "avx512" else dots, threads=16):
        assert (pg.asarray(a) @ pg.asarray(b)).numpy().tobytes() == found.tobytes()


@pytest.mark.parametrize(("left", "right"), [(2.0**-130, 2.0**100), (2.0**-70, 2.0**-60)], ids=["operand", "sum"])
def test_subnormals_vanish_within_the_bounds_but_not_in_exact_mode(dots, left, right):
    a, b = (pg.asarray(np.full((32, 32), value, pg.bfloat16)) for value in (left, right))
    assert not (a @ b).numpy().any()
    assert [fault.kind for fault in pg.check(pg.matmul, a, b).faults] == ["unstable"]  # The loss is told, as no bug.
    with pg.exact():
        assert ((a @ b).numpy().astype(np.float64) == 32 * left * right).all()
        gathered = pg.gather_mm(a[None], b[None], None, pg.asarray([0]))
        convolved = F.conv1d(pg.tile(a, (1, 2))[None, :16], b.reshape(32, 16, 2))
    assert all((x.numpy().astype(np.float64) == 32 * left * right).all() for x in (gathered, convolved))


def test_an_infinity_or_a_nan_stays_in_its_row_and_column(dots):
    a, b = whole_numbers([(35, 33), (33, 37)])
    a[3, 0], a[20, 32], b[32, 5], b[0, 36] = np.inf, np.nan, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = in_float64(np.matmul, (a, b))
    np.testing.assert_array_equal(
        (pg.asarray(a) @ pg.asarray(b)).numpy().astype(np.float32), expected.astype(np.float32)
    )
