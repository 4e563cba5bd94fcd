"""`DataLoader`: what it batches, in which order, and how its thread behaves."""

import threading
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parigrad as pg

ROWS, LABELS = np.arange(20, dtype=np.float32).reshape(10, 2), np.arange(10)
Pair = namedtuple("Pair", "x y")


class Counting:
    """Item i is i. It notes the threads that read it."""

    def __init__(self, broken=None):
        self.broken, self.readers, self.read = broken, set(), [threading.Event() for _ in range(100)]

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.readers.add(threading.current_thread())
        self.read[index].set()
        if index == self.broken:
            raise OSError("unreadable item")
        return index


def epoch(loader):
    return [label for batch in loader for label in batch.tolist()]


@pytest.mark.parametrize(
    "dataset",
    [
        lambda: (ROWS, LABELS),
        lambda: (pg.asarray(ROWS), LABELS),
        lambda: list(zip(ROWS, LABELS, strict=True)),
        lambda: list(map(Pair, ROWS.tolist(), LABELS.tolist())),
        lambda: {i: [pg.asarray(ROWS[i]), i] for i in range(10)},
    ],
    ids=["columns", "device-columns", "items", "python-numbers", "device-items"],
)
def test_every_kind_of_dataset_gives_the_same_batches(dataset, natively):
    loader = pg.DataLoader(dataset(), 4)
    batches = list(loader)
    assert len(batches) == len(loader) == 3
    for start, (x, y) in zip((0, 4, 8), batches, strict=True):
        assert (x.dtype, y.dtype, x.device, y.device) == (pg.float32, pg.int64, *[pg.ones(1).device] * 2)
        assert_array_equal(x, ROWS[start : start + 4])
        assert_array_equal(y, LABELS[start : start + 4])


def test_nested_items_keep_their_structure_and_text():
    items = [{"pair": Pair(np.float16(i), i > 0), "name": str(i), "extra": None} for i in range(2)]
    (batch,) = pg.DataLoader(items, 2)
    assert (batch["pair"].x.dtype, batch["pair"].y.tolist()) == (pg.float16, [False, True])
    assert (batch["name"], batch["extra"]) == (["0", "1"], [None, None])
    (batch,) = pg.DataLoader({"x": ROWS[:2], "name": np.array(["a", "b"])}, 2)
    assert (batch["x"].shape, batch["name"]) == ((2, 2), ["a", "b"])


def test_batches_go_to_the_device_that_was_asked_for(device):
    with pg.default_device("cpu"):
        (batch,) = pg.DataLoader([pg.ones(2), pg.ones(2)], 2, device=device)
    assert batch.device == pg.ones(1).device


def test_each_epoch_has_a_new_order_that_the_seed_repeats():
    loader = pg.DataLoader(np.arange(50), 8, shuffle=True, seed=3)
    first, second = epoch(loader), epoch(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    resumed = pg.DataLoader(range(50), 7, shuffle=True, seed=3, prefetch=0)
    resumed.epoch = 1
    assert epoch(resumed) == second
    assert epoch(pg.DataLoader(range(50), 8, shuffle=True, seed=4)) not in (first, second)


def test_without_a_seed_the_order_comes_from_the_global_stream():
    def orders(seed):
        pg.random.seed(seed)
        return [tuple(epoch(pg.DataLoader(range(50), 50, shuffle=True))) for _ in range(2)]

    found = orders(1) + orders(2)
    assert len(set(found)) == 4 and orders(1) + orders(2) == found


def test_a_drawn_seed_repeats_the_order():
    loader = pg.DataLoader(range(50), 50)
    loader.shuffle = True
    order = epoch(loader)
    assert order == epoch(pg.DataLoader(range(50), 50, True, pg.asarray(loader.seed).item())) != sorted(order)


class Noisy:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return pg.random.bits()


def test_a_dataset_that_draws_repeats_with_the_seed_and_leaves_the_callers_numbers_alone():
    def run(prefetch):
        pg.random.seed(0)
        loader = pg.DataLoader(Noisy(), 1, prefetch=prefetch)
        pairs = [(batch.item(), pg.random.bits().item()) for _ in range(2) for batch in loader]
        return tuple(zip(*pairs, strict=True))

    items, callers = run(2)
    assert (items, callers) == run(0) and len({*items, *callers}) == 24
    pg.random.seed(0)
    assert callers == tuple(pg.random.bits().item() for _ in range(12))


def test_shuffling_keeps_columns_together():
    for x, y in pg.DataLoader((ROWS, LABELS), 5, shuffle=True):
        assert_array_equal(x, ROWS[np.asarray(y)])


def test_a_short_last_batch_can_be_dropped():
    loader = pg.DataLoader(LABELS, 4, drop_last=True)
    assert (len(loader), epoch(loader)) == (2, list(range(8)))
    assert list(pg.DataLoader([], 4)) == []


def test_a_collate_function_gets_the_items():
    def padded(items):
        return np.array([item + [0] * (3 - len(item)) for item in items])

    assert epoch(pg.DataLoader([[1], [2, 3]], 2, collate_fn=padded)) == [[1, 0, 0], [2, 3, 0]]


def test_the_thread_reads_a_bounded_way_ahead_and_ends_when_the_iterator_is_dropped():
    dataset = Counting()
    batches = iter(pg.DataLoader(dataset, 2))
    next(batches)
    assert dataset.read[5].wait(30)
    (reader,) = dataset.readers
    del batches
    reader.join(30)
    assert not reader.is_alive() and not dataset.read[6].is_set()


def test_without_prefetching_the_caller_reads():
    dataset = Counting()
    assert epoch(pg.DataLoader(dataset, 50, prefetch=0)) == list(range(100))
    assert dataset.readers == {threading.current_thread()}


def test_an_error_in_the_dataset_reaches_the_caller_at_its_batch():
    batches = iter(pg.DataLoader(Counting(broken=3), 2))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(OSError, match="unreadable item"):
        next(batches)


@pytest.mark.parametrize(
    ("dataset", "batch_size", "message"),
    [
        (LABELS, 0, "batch_size"),
        (iter([1]), 1, "__getitem__"),
        ((ROWS, LABELS[1:]), 2, r"\[10, 9\] rows"),
        ([[1], [2, 3]], 2, "collate_fn"),
        ([{"a": 1}, {"b": 1}], 2, "keys"),
        ([(1, 2), (1,)], 2, "lengths"),
    ],
)
def test_misuse_is_explained(dataset, batch_size, message):
    with pytest.raises(pg.Error, match=message):
        list(pg.DataLoader(dataset, batch_size))
