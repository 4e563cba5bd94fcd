"""`pg.check` tells wrong, nonfinite and unstable apart, names the user's line, and changes nothing."""

import inspect
import tracemalloc

import numpy as np
import pytest
from devices import is_software
from op_table import FULL
from planted_faults.planting import Watch, miscompiling

import parigrad as pg
from parigrad import nn, optim
from parigrad.nn import functional as F
from parigrad.parity.checking import check_kernel


@pytest.fixture
def device(device):
    """The logic is the same on every device, and a software driver takes a second for each kernel."""
    if is_software(device) and not FULL:
        pytest.skip("slow on a software driver: set PARIGRAD_TEST_FULL=1")
    return device


def normal(*shape, seed=0, dtype=pg.float32):
    return pg.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def assert_fault(report, kind, op, function, text):
    """The fault is at the one line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    (line,) = [number for number, source in enumerate(lines, first) if text in source]
    fault = report.first_fault
    assert not report.ok and not report
    assert (fault.kind, fault.op, fault.file, fault.line) == (kind, op, __file__, line), fault


def check_miscompiled(op, rewrite, function, *args, **options):
    with Watch(lambda step: True, miscompiling(op, rewrite)).running():
        return pg.check(function, *args, **options)


def swapped(apply, a, b):
    return apply(b, a)


def gated(x, y):
    scaled = pg.exp(x * 0.5)
    difference = scaled - y
    bent = pg.tanh(difference)
    return bent * y


def test_a_sound_function_has_no_fault_and_runs_fused(device):
    report = pg.check(gated, normal(7, 33), normal(7, 33, seed=1))
    assert report.ok and report and report.first_fault is None
    (kernel,) = report.kernels
    assert kernel.ops == ("multiply", "exp", "subtract", "tanh", "multiply")
    assert 0 < kernel.error < 1e-6 and 0 < kernel.share_of_bound <= 1


def test_it_runs_the_kernels_that_compile_runs(device):
    def loss(x, weight):
        return F.softmax(F.gelu(x @ weight), -1).max(0)

    arguments = normal(9, 20), normal(20, 12)
    pg.eval(arguments)
    before = pg.stats().kernels_launched
    pg.eval(pg.compile(loss)(*arguments))
    launched = pg.stats().kernels_launched - before
    assert len(pg.check(loss, *arguments).kernels) == launched > 1


def test_device_moves_the_run_and_not_the_arrays(device):
    x = pg.asarray([1.0, 2.0], device="cpu")
    with pg.default_device("cpu"):
        report = pg.check(gated, x, x, device=device)
    assert report.ok and report.device == pg.zeros(1).device and x.device == "cpu"


def test_a_wrong_op_is_narrowed_to_itself_inside_its_kernel(device):
    report = check_miscompiled("subtract", swapped, gated, normal(7, 33), normal(7, 33, seed=1))
    assert_fault(report, "wrong", "subtract", gated, "scaled - y")
    assert report.first_fault.ops == ("subtract",) and len(report.kernels[0].ops) == 5


def test_a_fault_that_needs_two_ops_is_narrowed_to_both(device):
    def only_after_a_subtraction(apply, x):
        return apply(x * 1.01 if x.op == "sub" else x)

    report = check_miscompiled("tanh", only_after_a_subtraction, gated, normal(7, 33), normal(7, 33, seed=1))
    assert_fault(report, "wrong", "tanh", gated, "pg.tanh")
    assert report.first_fault.ops == ("subtract", "tanh")


def test_later_kernels_are_not_blamed_for_an_earlier_one(device):
    def f(x, y):
        return pg.cumsum(pg.cumsum(x - y, axis=0) * 2, axis=1)

    report = check_miscompiled("subtract", swapped, f, normal(7, 33), normal(7, 33, seed=1))
    assert len(report.kernels) > 2 and [fault.kernel for fault in report.faults] == [0]


@pytest.mark.parametrize(
    ("dtype", "error", "is_ok"),
    [(pg.float32, 2**-20, False), (pg.bfloat16, 2**-26, True), (pg.bfloat16, 2**-6, False), (pg.float16, 2**-9, False)],
    ids=str,
)
def test_the_bound_is_a_few_roundings_of_the_dtype(dtype, error, is_ok, device):
    x, y = normal(300, dtype=dtype), normal(300, seed=1, dtype=dtype)
    assert check_miscompiled("subtract", lambda apply, a, b: apply(a, b) * (1 + error), pg.subtract, x, y).ok == is_ok


@pytest.mark.parametrize("computed_in", [pg.bfloat16, pg.float32], ids=str)
def test_a_tie_that_is_rounded_the_wrong_way_is_wrong(computed_in, device):
    """257 lies halfway between two bfloat16 values, and must go to the even one."""

    def f(x, y):
        return (x.astype(computed_in) - y.astype(computed_in)).astype(pg.bfloat16)

    x, y = pg.asarray([256, 256], pg.bfloat16), pg.asarray([-1, -2], pg.bfloat16)
    assert pg.check(f, x, y).ok
    assert not check_miscompiled("subtract", lambda apply, a, b: apply(a + 0.25, b), f, x, y).ok


def test_the_bound_of_a_sum_follows_its_terms_and_not_its_result(device):
    """The terms cancel, so the result has no right digit, and yet the kernel is not wrong."""
    large = np.random.default_rng(0).standard_normal(2000).astype(np.float32) * 1e6
    report = pg.check(lambda x: x.sum(), pg.asarray(np.concatenate([large, [1e-3], -np.sort(large)]), pg.float32))
    assert max(kernel.error for kernel in report.kernels) > 0.1
    assert [fault.kind for fault in report.faults] == ["unstable"]


def emptied(build):
    (kernel := build()).body.items.clear()
    return kernel


def test_a_kernel_that_writes_nothing_is_wrong(device):
    with Watch(lambda step: True, emptied).running():
        assert pg.check(lambda x: x * 0, normal(40)).first_fault.kind == "wrong"


def test_a_kernel_that_works_in_place_can_be_run_again_alone(device):
    def f(x, index, updates):
        return pg.scatter_add(x * 2, index, updates) + 1

    with Watch(lambda step: "scatter_add" in step.ops, emptied).running():
        report = pg.check(f, normal(9), pg.asarray([1, 4]), normal(2))
    assert_fault(report, "wrong", "scatter_add", f, "pg.scatter_add")
    assert report.first_fault.evidence.spec.attr("in_place")
    assert check_kernel(report.first_fault.evidence, device).ok


def test_a_kernel_that_writes_past_its_output_is_wrong():
    """On the cpu alone. The checker's buffers have room for it."""

    def overrunning(build):
        kernel = build()
        builder = kernel.body.items[0].builder
        builder.store(kernel.arguments[-1], 64, builder.const(1234.5, pg.float32))
        return kernel

    with pg.default_device("cpu"), Watch(lambda step: True, overrunning).running():
        assert "past the end" in pg.check(lambda x: x * 2, normal(64)).first_fault.detail


def test_a_wrong_backward_kernel_names_the_forward_line(device):
    def f(x):
        doubled = x * 2
        waved = pg.sin(doubled)
        return waved.sum()

    def negated(apply, x):
        return -apply(x)

    assert check_miscompiled("cos", negated, f, normal(50)).ok
    assert_fault(check_miscompiled("cos", negated, f, normal(50), grad=True), "wrong", "cos", f, "pg.sin")


def test_grad_reaches_the_modules_that_a_function_uses(device):
    class Wave(nn.Module):
        def __init__(self):
            self.phase = normal(5)

        def forward(self, steps):
            return pg.sin(self.phase) * steps

    wave, steps = Wave(), pg.arange(5)
    for call in ((wave, steps), (lambda model: model(steps), wave), (lambda: wave(steps),)):
        report = check_miscompiled("cos", lambda apply, x: -apply(x), *call, grad=True)
        assert_fault(report, "wrong", "cos", Wave.forward, "pg.sin")


def test_each_of_several_launches_of_one_kernel_has_its_own_line(device):
    def f(x, y):
        first = pg.log(x)
        second = pg.log(y)
        return first, second

    report = pg.check(f, pg.asarray([1.0, 2.0]), pg.asarray([1.0, -2.0]))
    assert len(report.kernels) == 1
    assert_fault(report, "nonfinite", "log", f, "second =")


def test_the_first_op_to_make_a_nan_is_named_and_not_those_that_pass_it_on(device):
    def f(x):
        shifted = x - 1
        logs = pg.log(shifted)
        return pg.sqrt(pg.cumsum(logs) - 100).sum()

    assert_fault(pg.check(f, pg.asarray([3.0, 0.5, 2.0])), "nonfinite", "log", f, "pg.log")


@pytest.mark.parametrize(("dtype", "large"), [(pg.float32, 100), (pg.float16, 12)], ids=str)
def test_an_overflow_is_nonfinite(dtype, large, device):
    def f(x):
        weights = pg.exp(x)
        return weights / weights.sum()

    assert pg.check(f, pg.asarray([1, 2, 3], dtype)).ok
    assert_fault(pg.check(f, pg.asarray([1, large, 3], dtype)), "nonfinite", "exp", f, "pg.exp")


def test_an_overflow_is_named_even_if_the_result_is_finite(device):
    def f(x):
        squares = x * x
        return x / pg.sqrt(squares.sum())

    assert_fault(pg.check(f, pg.asarray([300, 2], pg.float16)), "nonfinite", "multiply", f, "x * x")


def test_a_nan_in_the_backward_pass_names_the_forward_line(device):
    def f(x):
        squares = (x * x).sum()
        length = pg.sqrt(squares)
        return length + 1

    assert pg.check(f, pg.zeros(3)).ok
    report = pg.check(f, pg.zeros(3), grad=True)
    assert_fault(report, "nonfinite", report.first_fault.op, f, "pg.sqrt")


def test_a_nan_in_a_loop_names_the_line_in_its_body(device):
    def step(state, x):
        state = pg.sqrt(state - x)
        return state, state * 2

    report = pg.check(lambda xs: pg.scan(step, pg.full(2, 9.0), xs), pg.asarray([[0.0, 0], [1, 1], [1, 5], [0, 0]]))
    assert_fault(report, "nonfinite", "sqrt", step, "pg.sqrt")


MASKINGS = {
    "where": lambda x, keep: F.softmax(pg.where(keep, x, -np.inf), -1),
    "added": lambda x, keep: F.softmax(x + pg.where(keep, 0.0, -np.inf), -1),
    "logarithm": lambda x, keep: F.softmax(x + pg.log(keep.astype(pg.float32)), -1),
    "returned": lambda x, keep: pg.where(keep, x, -np.inf) * 2,
    "dropped_branch": lambda x, keep: pg.where(x > 0, pg.log(x), 0.0),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_a_masks_infinity_is_no_fault(name, device):
    report = pg.check(MASKINGS[name], normal(6, 6), pg.asarray(np.tri(6, dtype=bool)), grad=name != "dropped_branch")
    assert report.ok, report.first_fault


def test_a_mask_that_is_passed_to_attention_is_no_fault(device):
    q, mask = normal(1, 20, 1, 16), pg.asarray(np.where(np.tri(20), 0, -np.inf), pg.float32)
    assert pg.check(lambda q, mask: F.attention(q, q, q, mask=mask), q, mask).ok


def test_a_nan_that_is_made_of_a_masks_infinity_is_a_fault(device):
    def f(x, keep):
        masked = pg.where(keep, x, -np.inf)
        return (masked * keep).sum()

    report = pg.check(f, normal(3), pg.asarray([True, False, True]))
    assert_fault(report, "nonfinite", "multiply", f, "masked * keep")


def test_a_nan_that_was_passed_in_has_no_maker(device):
    assert pg.check(gated, pg.asarray([1.0, np.nan]), pg.asarray([1.0, 2.0])).ok


def test_cancellation_is_unstable_at_the_op_where_the_error_grows(device):
    def variance(x):
        mean = x.mean(-1)
        mean_square = (x * x).mean(-1)
        spread = mean_square - mean * mean
        return spread * 3 + 1e-3

    assert pg.check(variance, normal(5, 100)).ok
    report = pg.check(variance, normal(5, 100) + 1e4)
    assert_fault(report, "unstable", "subtract", variance, "spread =")
    assert all(kernel.share_of_bound <= 1 for kernel in report.kernels)


def test_instability_is_traced_back_past_later_kernels(device):
    def f(x):
        raised = pg.cumsum(x, axis=0) + 1e7
        lowered = raised - 1e7
        return pg.tanh(pg.cumsum(lowered, axis=1))

    report = pg.check(f, normal(4, 9) * 0.3)
    assert_fault(report, "unstable", "subtract", f, "lowered =")
    assert report.first_fault.kernel < len(report.kernels) - 1


def training(seed):
    """It has every kind of state: parameters, buffers, moments, a count and random draws."""
    pg.random.seed(seed)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.5))
    optimizer = optim.AdamW(model.parameters(), lr=0.01)

    def step(x):
        loss, grads = pg.value_and_grad(lambda model: ((model(x) - 1) ** 2).mean())(model)
        optimizer.step(grads)
        return loss

    def state():
        arrays = model.state_dict() | {f"optimizer.{name}": x for name, x in optimizer.state_dict().items()}
        return {name: np.asarray(x).tobytes() for name, x in arrays.items()} | {"count": optimizer.step_count}

    return step, state


@pytest.mark.parametrize("wrap", [pg.compile, lambda step: step], ids=["compiled", "plain"])
def test_training_goes_on_as_if_it_had_never_been_checked(wrap, device):
    """The first check comes before the optimizer has any moments, and the second between replays."""
    x = normal(10, 6)

    def history(checks):
        step, state = training(3)
        step, seen = wrap(step), []
        for number in range(4):
            if number in checks:
                assert pg.check(step, x).ok
            seen += [state(), step(x).item()]
        return [*seen, state(), pg.random.normal((3,)).tolist()]

    assert history(checks=(0, 3)) == history(checks=())


def test_an_argument_that_is_changed_in_place_stays_as_it_was(device):
    def f(x):
        x -= 1
        return pg.log(x)

    x = pg.asarray([0.5, 2.0])
    assert_fault(pg.check(f, x), "nonfinite", "log", f, "pg.log")
    assert x.tolist() == [0.5, 2.0]


def test_a_function_that_raises_leaves_the_state_alone(device):
    step, state = training(3)
    x, before = normal(10, 6), state()
    with pytest.raises(ZeroDivisionError):
        pg.check(lambda x: (step(x), 1 / 0), x)
    assert state() == before


def test_it_keeps_the_data_of_few_kernels_at_a_time():
    def peak_bytes(depth):
        def chain(x):
            for number in range(depth):
                x = pg.cumsum(pg.tanh(x), axis=number % 2)
            return x

        tracemalloc.start()
        try:
            assert len(pg.check(chain, x).kernels) >= 2 * depth
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with pg.default_device("cpu"):
        x = normal(256, 512)
        pg.check(lambda x: pg.cumsum(pg.tanh(x), axis=0), x)  # Loads the modules.
        assert peak_bytes(24) < peak_bytes(4) + 4 * x.nbytes  # Keeping all would take 40 more arrays.


def test_an_index_out_of_range_raises_as_in_a_real_run(device):
    with pytest.raises(IndexError):
        pg.check(lambda x, index: x[index], normal(4), pg.asarray([1, 7]))


def test_misuse_is_refused_with_the_cure():
    with pytest.raises(TypeError, match="needs a function"):
        pg.check(pg.zeros(2))
    with pytest.raises(pg.DeviceError, match="no device 'tpu'"):
        pg.check(pg.exp, pg.zeros(2), device="tpu")
    with pytest.raises(ValueError, match="needs a floating result"):
        pg.check(lambda x: x + 1, pg.arange(3), grad=True)
    with pytest.raises(pg.Error, match="from outside"):
        pg.compile(lambda x: pg.check(pg.exp, x))(pg.zeros(2))


@pytest.mark.parametrize("op", ["tanh", "erf", "sigmoid"])
def test_a_small_fault_shows_where_a_function_is_flat_though_its_operand_is_in_doubt(op, device):
    rng, function = np.random.default_rng(0), {"tanh": pg.tanh, "erf": pg.erf, "sigmoid": F.sigmoid}[op]
    x, weight = (pg.asarray(rng.uniform(0.5, 1, shape), pg.float32) for shape in ((8, 64), (64, 8)))
    assert pg.check(lambda x, weight: function(x @ weight), x, weight).ok
    report = check_miscompiled(op, lambda apply, x: apply(x) * 1.00001, lambda x, w: function(x @ w), x, weight)
    assert report.first_fault.kind == "wrong" and report.first_fault.detail.startswith("64 of 64 elements")
