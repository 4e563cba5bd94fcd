"""`compile`: signatures, state that never goes stale, results that are never overwritten, and its errors."""

import copy
import functools
import inspect
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import parigrad as pg
from parigrad import nn, optim

pytestmark = pytest.mark.usefixtures("device")


def number(value):
    return pg.asarray(float(value))


class Holder(nn.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return x * self.w


class Plain:
    def __init__(self, scale):
        self.scale = scale

    def times(self, x):
        return x * self.scale


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


@dataclass
class Settings:
    scale: object


@dataclass(frozen=True)
class Frozen:
    scale: object


def test_each_call_uses_its_own_python_scalar():
    f, x = pg.compile(pg.minimum), pg.asarray([0.0, 1.0, 3.0])
    assert [f(x, c).tolist() for c in (0.5, 2.0, 0.5)] == [[0, 0.5, 0.5], [0, 1, 2], [0, 0.5, 0.5]]


@pytest.mark.parametrize("wrap", [Plain, Slotted, Settings, Frozen])
def test_equal_values_of_other_types_or_signs_are_told_apart(wrap):
    f = pg.compile(lambda x, box: x * box.scale)
    assert [f(pg.asarray(True), wrap(c)).dtype for c in (1, 1.0, True)] == [pg.int64, pg.float32, pg.bool]
    assert [bool(np.signbit(f(number(1), wrap(c)).item())) for c in (0.0, -0.0)] == [False, True]


@pytest.mark.parametrize("wrap", [Plain, Slotted, Settings, lambda scale: types.SimpleNamespace(scale=scale)])
@pytest.mark.parametrize("make", [float, number, np.array])
def test_changes_deep_inside_an_object_argument_are_seen(wrap, make, traces):
    inner = wrap(make(2.0))
    f = pg.compile(lambda x, box: x * box.scale[0].scale)
    outer = wrap([inner])
    assert [f(number(1), outer).item() for _ in range(2)] == [2, 2]
    assert len(traces) == 1
    inner.scale = make(3.0)
    assert f(number(1), outer).item() == 3
    inner.scale += 1
    assert f(number(1), outer).item() == 4


def test_state_assigned_to_a_plain_object_argument_advances():
    box = Plain(number(1))
    f = pg.compile(lambda box: setattr(box, "scale", box.scale + 1) or box.scale)
    assert [f(box).item(), f(box).item(), box.scale.item()] == [2, 3, 3]


def test_methods_partials_and_cycles_as_arguments_follow_their_objects(traces):
    box, f = Plain(2.0), pg.compile(lambda g, x: g(x))
    box.itself = box
    for scale in (2.0, 2.0, 5.0):
        box.scale = scale
        assert f(box.times, number(1)).item() == f(functools.partial(Plain.times, box), number(1)).item() == scale
        assert len(traces) == 2 or scale == 5


def test_a_compiled_function_as_an_argument_traces_once(traces):
    double, f = pg.compile(lambda x: x * 2), pg.compile(lambda g, x: g(x))
    assert [f(double, double(pg.ones(n)).sum()).item() for n in (2, 1)] == [8, 4]
    assert len(traces) == 1 + 2  # The inner one has two shapes of its own.


def test_shapes_dtypes_and_modes_are_in_the_signature(traces):
    f = pg.compile(lambda x: x @ x, dynamic=False)
    for _ in range(2):
        assert f(pg.ones((2, 2))).dtype == pg.float32
        assert f(pg.ones((3, 3))).tolist() == [[3] * 3] * 3
        assert f(pg.ones((2, 2), pg.float64)).dtype == pg.float64
        with pg.autocast(pg.bfloat16):
            assert f(pg.ones((2, 2))).dtype == pg.bfloat16
        with pg.matmul_precision("tf32"):
            f(pg.ones((2, 2)))
    assert len(traces) == 5


def test_numpy_arguments_are_arrays_at_any_depth_of_nesting(traces):
    f = pg.compile(lambda x: x.to(pg.ones(()).device).sum())
    assert [f(np.full(2, n, np.float32)).item() for n in (1, 2)] == [2, 4]
    assert len(traces) == 1
    assert pg.grad(lambda w: w * f(np.ones(2, np.float32)))(1.0).item() == 2


def test_closure_arrays_are_read_and_written_at_each_call(traces):
    total, step = number(0), number(1)
    f = pg.compile(lambda: total.__iadd__(step) * 1)
    assert [f().item(), f().item()] == [1, 2]
    step[...] = 10
    assert (f().item(), total.item(), len(traces)) == (12, 12, 1)


def test_results_snapshots_and_views_never_change():
    state = pg.asarray([1.0, 2.0])
    f, held = pg.compile(lambda: (state.copy(), state.__iadd__(1))), []
    for take in (pg.Array.copy, np.asarray, lambda x: x * 1, lambda x: x[::1], lambda x: x.reshape(2)):
        held.append((take(state), *f()))
    for n, (snapshot, before, after) in enumerate(held):
        assert (snapshot.tolist(), before.tolist(), after.tolist()) == ([n + 1, n + 2], [n + 1, n + 2], [n + 2, n + 3])


@pytest.mark.parametrize(("products", "rows"), [(6, 1 << 16), (2, 1 << 19)], ids=["cheap to copy", "dear to copy"])
def test_large_results_are_right_whether_their_places_recur_or_not(products, rows, device):
    def shifted(x):
        for _ in range(products):
            x = x @ turn
        calls[...] += 1
        return x + calls, x.sum(0)

    values = np.random.default_rng(0).integers(-9, 9, (rows, 16)).astype(np.float32)
    turn, calls = pg.asarray(np.roll(np.eye(16, dtype=np.float32), 1, 1)), pg.zeros(())
    compiled, inputs, kept = pg.compile(shifted), [pg.asarray(values + n) for n in range(3)], []
    for call in range(40):
        which = call % 3 if call > 20 else 0
        expected, found = np.roll(values + which, products, 1), compiled(inputs[which])
        np.testing.assert_array_equal(np.asarray(found[0]), expected + (call + 1))
        np.testing.assert_array_equal(np.asarray(found[1]), expected.sum(0))
        if call % 5 == 4 or 10 < call < 14:
            kept.append((found[0], expected + (call + 1)))
    for found, expected in kept:
        np.testing.assert_array_equal(np.asarray(found), expected)


def test_a_result_that_is_then_written_leaves_constants_and_its_twin_alone():
    make = pg.compile(lambda: [pg.asarray([1.0, 2.0])] * 2)
    bump = pg.compile(lambda x: x.__iadd__(1).sum())
    first, twin = make()
    assert bump(first).item() == 5
    assert twin.tolist() == make()[0].tolist() == [1, 2]


def test_borrowed_memory_is_never_written():
    source = np.ones(4, np.float32)
    x = pg.asarray(source, device="cpu", copy=False)
    pg.compile(lambda: x.__iadd__(1))()
    assert (x.tolist(), source.tolist()) == ([2] * 4, [1] * 4)


def test_arguments_written_in_place_may_alias_each_other_and_state():
    def f(a, b, state):
        a += 1
        return a * 100 + b * 10 + state

    ours, theirs = ([number(n) for n in (1, 2, 3)] for _ in range(2))
    compiled = pg.compile(lambda a, b: f(a, b, ours[2]))
    for i, j in [(0, 1), (0, 0), (2, 1), (1, 2), (2, 2), (1, 0), (0, 0)]:
        assert compiled(ours[i], ours[j]).item() == f(theirs[i], theirs[j], theirs[2]).item()
        assert [x.item() for x in ours] == [x.item() for x in theirs]


@pytest.mark.parametrize("kind", ["swap", "tuple", "list item", "dict item"])
def test_state_assigned_inside_advances_at_each_call(kind, traces):
    m = Holder(a=number(0), b=number(1), pair=(number(0), number(1)))
    m.items = [number(0), number(1)] if kind == "list item" else {0: number(0), 1: number(1)}

    def fibonacci():
        if kind == "swap":
            m.a, m.b = m.b, m.a + m.b
            return m.b
        if kind == "tuple":
            m.pair = m.pair[1], m.pair[0] + m.pair[1]
            return m.pair[1]
        m.items[0], m.items[1] = m.items[1], m.items[0] + m.items[1]
        return m.items[1]

    f = pg.compile(fibonacci)
    assert [f().item() for _ in range(5)] == [1, 2, 3, 5, 8]
    assert (fibonacci().item(), f().item(), len(traces)) == (13, 21, 6 if "item" in kind else 1)


def test_state_may_start_absent_and_grow():
    m = Holder(cache=None, outputs=[], calls=0)

    @pg.compile
    def f(x):
        m.cache = x if m.cache is None else pg.concat([m.cache, x])
        m.outputs.append(m.cache.sum())
        m.calls += 1

    for n in (1, 2, 3):
        f(pg.full(1, float(n)))
    assert (m.cache.tolist(), [x.item() for x in m.outputs], m.calls) == ([1, 2, 3], [1, 3, 6], 3)


@pytest.mark.parametrize("old_lives", [False, True])
def test_replaced_parameters_are_followed(old_lives):
    m, old = Holder(w=number(1), more=[number(1)], layers={"a": Holder(w=number(1))}), []
    f = pg.compile(lambda: m.layers["a"](m(m.more[0])))
    assert f().item() == 1
    if old_lives:
        old += [m.w, m.more[0], m.layers["a"]]
    m.more[0] = number(3)
    assert f().item() == 3
    m.layers["a"] = Holder(w=number(5))
    assert f().item() == 15
    m.w = number(2)
    assert f().item() == 30


def test_an_array_reached_by_closure_too_is_not_replaced_with_the_attribute():
    m = Holder(w=(w := number(1)))
    f = pg.compile(lambda: m.w * 10 + w)
    assert f().item() == 11
    m.w = number(2)
    assert f().item() == 21


def test_tying_untying_and_freezing_change_the_gradients():
    m = Holder(a=number(2), b=number(3))
    f = pg.compile(pg.grad(lambda m: m.a * m.b))

    def grads():
        return {name: grad.item() for name, grad in f(m).items()}

    assert grads() == {"a": 3, "b": 2}
    m.b = m.a
    assert grads() == {"a": 4}
    m.b = number(5)
    assert grads() == {"a": 5, "b": 2}
    m.freeze("a")
    assert grads() == {"b": 2}
    m.unfreeze()
    m.c = number(1)
    assert grads() == {"a": 5, "b": 2, "c": 0}


def test_a_parameter_that_is_also_an_argument_gets_its_whole_gradient():
    m = Holder(w=number(3))

    def slope(x):
        return pg.grad(lambda m: m(x))(m)["w"]

    for f in (slope, pg.compile(slope)):
        assert [f(x).item() for x in (number(3), m.w, number(3))] == [3, 6, 3]


def test_attributes_that_were_not_used_cause_no_trace(traces):
    m = Holder(w=number(2), history=[])
    f = pg.compile(pg.grad(lambda m: m(3.0)))
    for epoch in range(3):
        m.epoch = epoch
        m.history.append(f(m)["w"].item())
    assert (m.history, len(traces)) == ([3, 3, 3], 1)


def test_setting_an_attribute_to_the_same_changed_object_is_seen():
    m = Holder(settings=(settings := Settings(2.0)))
    f = pg.compile(lambda x: x * m.settings.scale)
    assert f(number(1)).item() == 2
    settings.scale = 3.0
    m.settings = settings
    assert f(number(1)).item() == 3


def test_modes_loading_casting_and_hooks_are_seen():
    m = nn.Sequential(Holder(w=number(2)), nn.Dropout(1.0))
    f, x = pg.compile(m), number(1)
    assert [m.train(mode) and f(x).item() for mode in (True, False, True, False)] == [0, 2, 0, 2]
    m.load_state_dict({"0.w": 3.0})
    assert f(x).item() == 3
    handle = m[0].register_forward_hook(lambda module, args, output: output + 1)
    assert f(x).item() == 4
    handle.remove()
    m.to(pg.float64)
    assert (f(x).item(), f(x).dtype) == (3, pg.float64)


def test_the_random_stream_advances_and_restarts_as_it_does_uncompiled():
    def draw():
        return pg.random.bits(3), pg.random.bits(3)

    f, runs = pg.compile(draw), []
    for functions in ([draw] * 3, [f] * 3, [f, draw, f]):
        pg.random.seed(7)
        runs.append([tuple(x.tolist()) for g in functions for x in g()])
    assert runs[0] == runs[1] == runs[2]
    assert len(set(runs[0])) == 6


def test_rates_and_schedules_are_read_at_each_call_with_no_new_trace(traces):
    w = number(0)
    optimizer = optim.SGD({"w": w}, lr=1.0)
    f = pg.compile(lambda: optimizer.step({"w": number(-1)}) or w)
    assert f().item() == 1
    optimizer.lr = 10.0
    assert f().item() == 11
    optimizer.lr = lambda step: 100.0 * step
    assert [f().item(), f().item()] == [211, 511]
    optimizer.param_groups[0]["lr"] = 1000.0
    assert (f().item(), optimizer.step_count, len(traces)) == (1511, 5, 1)


def test_new_groups_members_momentum_and_loaded_state_are_seen():
    def history(transform):
        parameters, b = {"a": number(0)}, number(0)
        optimizer = optim.SGD(parameters, lr=1.0)
        step, values, saved = transform(lambda: optimizer.step({"a": number(1), "b": number(2)})), [], {}
        for change in (
            lambda: None,
            lambda: optimizer.param_groups.append({"params": {"b": b}}),
            lambda: optimizer.param_groups[0].update(momentum=0.5),
            lambda: saved.update(optimizer.state_dict()),
            lambda: parameters.update(a=number(100)),
            lambda: optimizer.load_state_dict(saved),
        ):
            change()
            step()
            values.append((parameters["a"].item(), b.item()))
        return values

    assert history(pg.compile) == history(lambda f: f)


def test_an_optimizer_made_inside_starts_afresh_at_each_call():
    def fit(x):
        optimizer = optim.Adam({"w": (w := x * 1)}, lr=0.5)
        for _ in range(2):
            optimizer.step({"w": w * 2})
        return w

    f = pg.compile(fit)
    assert [f(number(1)).item() for _ in range(3)] == pytest.approx([fit(number(1)).item()] * 3)


def test_the_step_count_cannot_be_frozen_into_a_trace():
    optimizer = optim.SGD({"w": number(0)})
    with pytest.raises(pg.TraceError, match="step count"):
        pg.compile(lambda x: x * optimizer.step_count)(number(1))


def test_repeated_recompiles_warn_and_name_the_argument():
    f = pg.compile(lambda scale, rows: rows.sum() * scale, dynamic=False)
    with pytest.warns(UserWarning, match="argument 'rows' keeps changing") as warned:
        assert [f(number(1), pg.ones(n)).item() for n in range(8)] == list(range(8))
    assert warned[0].filename == __file__


@pytest.mark.parametrize("read", [float, bool, np.asarray, str])
def test_reading_while_tracing_names_the_line(read):
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(pg.TraceError, match=rf"test_compile.py:{line} reads.*debug_print"):
        pg.compile(lambda x: read(x + 1))(number(1))


def test_an_array_that_the_function_leaves_outside_has_its_value():
    kept = []
    pg.compile(lambda x: kept.append(x + 1))(number(1))
    assert (kept[0].item(), pg.compile(lambda x: x * 2)(kept[0]).item()) == (2, 4)


def test_debug_print_prints_at_each_call(capsys):
    f = pg.compile(lambda x: pg.debug_print("x is {}", x + 1))
    f(number(1))
    f(number(2))
    assert capsys.readouterr().out == "x is 2.0\nx is 3.0\n"


def test_an_exception_in_a_trace_changes_nothing():
    m = Holder(w=number(1), items=[number(1)])
    optimizer = optim.AdamW(m.parameters())

    def broken():
        optimizer.step({"w": pg.random.normal()})
        m.items[0], m.extra = m.w * 2, m.w * 3
        raise KeyError("broken")

    pg.random.seed(0)
    expected = pg.random.bits().item()
    pg.random.seed(0)
    with pytest.raises(KeyError):
        pg.compile(broken)()
    assert (m.w.item(), m.items[0].item(), hasattr(m, "extra"), optimizer.step_count) == (1, 1, False, 0)
    assert pg.random.bits().item() == expected


def test_threads_share_a_function_and_lose_no_update(device):
    total = number(0)
    f = pg.compile(lambda x: (total.__iadd__(1), x * 2)[1])

    def work(n):
        with pg.default_device(device):
            return f(number(n)).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(200))) == list(range(0, 400, 2))
    assert total.item() == 200


def test_a_trace_is_invisible_to_other_threads_and_never_outlives_their_changes():
    m, seen = Holder(w=number(1), scale=2.0), []

    def meddle():
        seen.append(m.w.item())
        m.scale = 3.0

    @pg.compile
    def f():
        m.w *= m.scale
        (thread := threading.Thread(target=meddle)).start()
        thread.join()

    f()
    f()
    assert (seen, m.w.item()) == ([1, 2], 6)


def test_a_capture_replays_on_present_values_without_running_python():
    x, calls = pg.asarray([1.0, 2.0, 3.0, 4.0]), []
    captured = pg.capture(lambda: calls.append(1) or x * 2)
    result, first = captured.result, captured.result.copy()
    captured.replay()
    assert result.tolist() == [2, 4, 6, 8]
    x[...] = pg.asarray([5.0, 6.0, 7.0, 8.0])
    captured.replay()
    assert (result.tolist(), first.tolist(), calls) == ([10, 12, 14, 16], [2, 4, 6, 8], [1])


def test_a_capture_ignores_python_state_and_the_modes_of_a_replay(traces):
    x, settings = pg.ones((1, 1)), {"scale": 2.0}
    captured = pg.capture(lambda: x @ x * settings["scale"])
    settings["scale"], x[...] = 5.0, 3
    with pg.autocast(pg.bfloat16):
        captured.replay()
    assert (captured.result.item(), captured.result.dtype, len(traces)) == (18, pg.float32, 1)


def test_a_capture_refreshes_arrays_that_it_left_outside():
    x, kept = number(1), {}
    captured = pg.capture(lambda: kept.update(y=x + 1) or 42)
    x += 1
    captured.replay()
    assert (captured.result, kept["y"].item()) == (42, 3)


def test_explain_shows_fusion_memory_and_source_and_changes_nothing(capsys):
    state = pg.zeros(64)
    pg.explain(lambda x: state.__iadd__(pg.tanh(x) * 2).shape, pg.ones(64))
    text = capsys.readouterr().out
    for part in ("1 launch of 1 kernel ", "tanh", "test_compile.py:", "1 updated in place", "source of kernel 0"):
        assert part in text
    assert state.tolist() == [0] * 64


@pytest.mark.parametrize("edit", ["set item", "new dict", "append", "insert", "swap"])
def test_entries_that_a_call_leaves_alone_stay_the_same_objects(edit):
    w, inner = number(1), {"v": number(2)}
    m = Holder(table={"w": w, "inner": inner, "last": None}, items=[w, inner])

    @pg.compile
    def f(x):
        y = x * m.table["w"]
        if edit == "set item":
            m.table["last"] = y
        elif edit == "new dict":
            m.table = {**m.table, "last": y}
        elif edit == "swap":
            m.items.reverse()
        else:
            m.items.insert(0 if edit == "insert" else len(m.items), y)
        return y

    for n in (1, 2, 3):
        assert f(number(1)).item() == n
        assert m.table["w"] is w and m.table["inner"] is inner
        assert {id(w), id(inner)} <= set(map(id, m.items))
        w += 1


def test_a_container_replaced_between_calls_is_the_one_that_changes():
    m = Holder(table={"last": number(0)})
    f = pg.compile(lambda x: m.table.update(last=x * 2))
    f(number(1))
    old, m.table = m.table, {"last": number(0)}
    f(number(5))
    assert (old["last"].item(), m.table["last"].item()) == (2, 10)


@pytest.mark.parametrize("held", [False, True], ids=["looked up", "held"])
def test_a_groups_rate_set_in_a_step_applies_from_that_line_on(held):
    m = Holder(w=number(0))
    optimizer = optim.SGD(dict(m.parameters()), lr=64.0)
    first = optimizer.param_groups[0] if held else None

    @pg.compile
    def step(lr):
        group = first if held else optimizer.param_groups[0]
        group["lr"] = lr
        optimizer.step({"w": number(1)})
        group["lr"] *= 8

    for lr, expected in ((1.0, -1), (2.0, -3), (1.0, -4), (1.0, -5)):
        step(lr)
        assert (m.w.item(), optimizer.param_groups[0]["lr"]) == (expected, 8 * lr)


def test_an_array_assigned_to_a_plain_dict_is_carried_to_the_next_call():
    p = {"w": number(1)}
    f = pg.compile(lambda: p.update(w=p["w"] - 1))
    f()
    f()
    assert p["w"].item() == -1


@pg.compile
def doubled(x):
    return x * 2


def test_a_compiled_function_can_be_copied_and_pickled():
    box = Plain(2.0)
    box.f = pg.compile(box.times)
    assert box.f(number(1)).item() == 2
    for twin in (copy.deepcopy(box), pickle.loads(pickle.dumps(box))):
        twin.scale = 3.0
        assert (twin.f(number(1)).item(), box.f(number(1)).item()) == (3, 2)
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_a_write_to_a_row_that_is_never_used_is_reported():
    x, f = pg.zeros((2, 2)), pg.compile(lambda row: row.__iadd__(1) is None)
    f(x[0])
    with pytest.raises(pg.LostWriteError):
        f(pg.zeros(2))


def test_a_call_on_borrowed_memory_sees_what_it_held_then():
    source, f = np.zeros(4, np.float32), pg.compile(pg.sum)
    x, sums = pg.asarray(source, device="cpu", copy=False), []
    for source[:] in range(3):
        sums.append(f(x))
    assert [total.item() for total in sums] == [0, 4, 8]
