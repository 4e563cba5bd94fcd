"""Writes that cannot reach the array that they were meant for are errors, and no others are."""

import copy
import gc
import operator
import pickle
import sys
import threading

import numpy as np
import pytest

import parigrad as pg
from parigrad import nn, optim


class Holder:
    pass


HELD = Holder()


def test_a_write_to_a_temporary_raises_at_once(device):
    x, i = pg.zeros((2, 2)), 0
    with pytest.raises(pg.LostWriteError, match=rf"test_lost_writes.py:{sys._getframe().f_lineno + 1} .*x\[i, j\] = v"):
        x[i][1] = 5
    with pytest.raises(pg.LostWriteError):
        x[i][1] += 5
    with pytest.raises(pg.LostWriteError):
        x.reshape(-1)[0] = 5
    with pytest.raises(pg.LostWriteError):
        x.T[1:] = 5
    with pytest.raises(pg.LostWriteError):
        x[x == 0][:] = 5
    with pytest.raises(pg.LostWriteError):
        pg.stop_gradient(x)[...] *= 2
    with pytest.raises(pg.LostWriteError):
        nn.Linear(2, 2).state_dict()["bias"][0] = 5
    assert x.tolist() == [[0, 0], [0, 0]]


def test_an_array_with_any_kind_of_name_can_be_written():
    global named
    local, closed, named, HELD.field = (pg.zeros(2) for _ in range(4))
    items, entries = [pg.zeros(2)], {"w": pg.zeros(2)}

    def write(argument):
        argument[0] += 1
        closed[0] = 1
        return argument

    local[0] = named[0] = HELD.field[0] = items[0][0] = entries["w"][0] = 1
    local[1:] = 0
    operator.setitem(local, 1, 0)
    HELD.field.__setitem__(1, 0)
    scope = {"pg": pg}
    exec("x = pg.zeros(2); x[0] = 1", scope)
    written = write(pg.zeros(2)), local, closed, named, HELD.field, items[0], entries["w"], scope["x"]
    assert [x.tolist() for x in written] == [[1, 0]] * len(written)


def halve_rows(x):
    for row in x:
        row /= 2


def standardize_rows(x):
    for row in x:
        row -= row.mean()
        row /= row.std()


def fill_through_reshape(x):
    flat = x.reshape(-1)
    flat[0] = 5
    flat[1] = flat[0]


def scale_parts(x):
    for part in pg.split(x, 2):
        part *= 2


def write_to_shared_memory(x):
    shared = pg.from_dlpack(np.zeros(2))
    shared[0] = 1


def zeroing(view):
    return lambda x: nn.init.zeros_(view(x))


LOST = {
    "slice": lambda x: nn.init.constant_(x[1:3], 1),
    "rows": halve_rows,
    "rows, twice": standardize_rows,
    "reshape": fill_through_reshape,
    "split": scale_parts,
    "running statistics": lambda x: nn.functional.batch_norm(x, x[0], x[1], training=True),
    "shared": write_to_shared_memory,
    "index array": zeroing(lambda x: x[[0, 1]]),
    "view of a view": zeroing(lambda x: x.T.reshape(-1)[1:]),
    "unstack": zeroing(lambda x: pg.unstack(x)[0]),
    **{
        name: zeroing(getattr(pg, name))
        for name in ("ravel", "squeeze", "expand_dims", "flip", "diagonal", "real", "matrix_transpose", "stop_gradient")
    },
}


@pytest.mark.sampled(1 / 8)
@pytest.mark.parametrize("name", LOST)
def test_a_copy_that_is_written_and_never_used_raises_once_at_the_next_evaluation(device, name):
    x = pg.asarray([[1.0, 2.0], [3.0, 5.0]])
    LOST[name](x)
    with pytest.raises(pg.LostWriteError, match=r"test_lost_writes.py:\d+ wrote .* x\[i\] /= 2"):
        x.tolist()
    assert x.tolist() == [[1, 2], [3, 5]]


def test_the_error_names_the_line_of_the_write():
    x = pg.ones((3, 2))
    halve_rows(x)
    line = halve_rows.__code__.co_firstlineno + 2
    with pytest.raises(pg.LostWriteError, match=rf"^\S*test_lost_writes.py:{line} wrote"):
        pg.eval(x)


def test_a_copy_in_a_dead_cycle_is_found_too():
    x, holder = pg.ones(3), Holder()
    holder.itself, holder.part = holder, x[1:]
    holder.part += 1
    del holder
    gc.collect()
    with pytest.raises(pg.LostWriteError):
        pg.eval(x)


def used_row(x):
    row = x[0]
    row += 1
    return row.sum()


def unread_use(x):
    row = x[0]
    row += 1
    _ = row * 2
    return x[0].sum() + 2


def augmented_item(x):
    x = x.copy()
    x[0] += 1
    x[1:][...].sum()
    return x[0].sum()


def written_back(x):
    x = x.copy()
    for number, row in enumerate(x):
        row[0] += 1
        row[1] += 1
        x[number] = row
    return x[0].sum()


def idle_last_update(x):
    state, seen = x[0], []
    for _ in range(2):
        seen.append(state.sum())
        state += 1
    return seen[-1]


def idle_last_update_on_one_line(x):
    scope = {"x": x}
    exec("state = x[0]; state += 1; seen = state.sum(); state += state", scope)
    return scope["seen"]


def idle_writes_to_own_arrays(x):
    for made in (x * 2, x.copy(), pg.zeros((2, 2)), x.sum(0), (x + 1).reshape(-1), nn.functional.softmax(x, 0)):
        made += 1
    _, norm = optim.clip_grad_norm({"w": x[0]}, 1.0)
    return x[0].sum() + 2 + 0 * norm


def copied_row(x):
    row = x[0]
    row += 1
    return copy.deepcopy(row).sum()


def compiled_use(x):
    row = x[0]
    row += 1
    return pg.compile(pg.sum)(row)


def in_thread(f):
    def run(x):
        results = []
        (thread := threading.Thread(target=lambda: results.append(f(x).item()))).start()
        thread.join()
        return pg.asarray(results[0])

    return run


WAYS = {
    "plain": lambda f: f,
    "grad": lambda f: lambda x: pg.value_and_grad(f)(x)[0],
    "vmap": lambda f: lambda x: pg.vmap(f)(x[None])[0],
    "scan": lambda f: lambda x: pg.scan(lambda carry, item: (carry + f(item), None), 0.0, x[None])[0],
    "compile": pg.compile,
    "thread": in_thread,
}
RIGHT = [
    used_row, unread_use, augmented_item, written_back, idle_last_update, idle_last_update_on_one_line,
    idle_writes_to_own_arrays, copied_row, compiled_use,
]  # fmt: skip


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("program", RIGHT, ids=lambda f: f.__name__)
def test_right_programs_meet_no_error(on_cpu, program, way):
    x, run = pg.asarray([[1.0, 2.0], [3.0, 4.0]]), WAYS[way](program)
    assert [run(x).item() for _ in range(2)] == [5, 5]
    assert x.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("way", [name for name in WAYS if name != "thread"])
def test_a_write_is_lost_under_every_transform(on_cpu, way):
    def program(x):
        halve_rows(x)
        return x.sum()

    with pytest.raises(pg.LostWriteError):
        WAYS[way](program)(pg.ones((2, 2))).item()


def test_a_written_copy_is_an_ordinary_array():
    x = pg.ones((2, 2))
    rows = [nn.init.zeros_(x[0]) for _ in range(4)]
    assert pickle.loads(pickle.dumps(rows[0])).tolist() == np.asarray(rows[1]).tolist() == [0, 0]
    assert repr(rows[2]).startswith("Array([0., 0.]") and (x[0] - rows[3]).tolist() == [1, 1]
    assert all(type(row) is pg.Array for row in rows)


def test_a_thread_hears_of_its_own_lost_writes_and_of_those_of_ended_threads():
    x, errors, has_written, may_read = pg.ones((2, 2)), [], threading.Event(), threading.Event()

    def lose_and_read():
        halve_rows(x)
        has_written.set()
        may_read.wait()
        try:
            x.tolist()
        except pg.LostWriteError as error:
            errors.append(error)
        halve_rows(x)

    (thread := threading.Thread(target=lose_and_read)).start()
    has_written.wait()
    try:
        assert x.sum().item() == 4
    finally:
        may_read.set()
        thread.join()
    assert len(errors) == 1
    with pytest.raises(pg.LostWriteError):
        x.tolist()


def test_a_lost_write_is_reported_only_once_the_file_is_saved(tmp_path):
    x = pg.ones((2, 2))
    for row in x:
        row /= 2
    del row
    with pytest.raises(pg.LostWriteError):
        pg.save(tmp_path / "x.safetensors", {"x": x})
    assert pg.load(tmp_path / "x.safetensors")["x"].tolist() == [[1, 1]] * 2
