"""`DataLoader`: a dataset as batches on a device, gathered ahead of their use."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from parigrad.arrays import random
from parigrad.arrays.array import Array
from parigrad.arrays.control import default_device
from parigrad.arrays.creation import asarray
from parigrad.arrays.manipulation import stack
from parigrad.arrays.operands import SCALARS, chosen_device, host_values
from parigrad.core.errors import ArgumentError, DTypeError, ShapeError
from parigrad.core.shapes import as_integer, ceil_div
from parigrad.core.trees import flatten, map_leaves


def _is_numbers(item: Any) -> bool:
    return type(item) in SCALARS or isinstance(item, np.number) or (type(item) is list and all(map(_is_numbers, item)))


def _check_alike(what: str, found: Iterable[Any]) -> None:
    if len(kinds := list(dict.fromkeys(found))) > 1:
        raise ShapeError(
            f"DataLoader: the items of a batch differ in their {what}: {kinds[0]} and {kinds[1]}. Make them alike, or "
            "pass a collate_fn that pads them."
        )


def _collated(items: Sequence[Any]) -> Any:
    """One item whose arrays and numbers have a new first axis. Anything else, such as text, makes a list."""
    first = items[0]
    if isinstance(first, Mapping):
        _check_alike("keys", (frozenset(item) if isinstance(item, Mapping) else None for item in items))
        return {key: _collated([item[key] for item in items]) for key in first}
    if isinstance(first, tuple | list) and not _is_numbers(first):
        _check_alike("lengths", (len(item) if isinstance(item, tuple | list) else None for item in items))
        fields = [_collated(field) for field in zip(*items, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if isinstance(first, str | bytes) or not (hasattr(first, "__array__") or _is_numbers(first)):
        return list(items)
    _check_alike("shapes", (tuple(item.shape) if hasattr(item, "shape") else np.shape(item) for item in items))
    if isinstance(first, Array):
        return stack(items)
    return np.stack([host_values(item) for item in items]) if hasattr(first, "__array__") else host_values(list(items))


def _is_columns(dataset: Any) -> bool:
    """Whether it is an array, or a tuple or named dict of them, of which one index takes a whole batch."""
    if isinstance(dataset, dict) and all(isinstance(key, str) for key in dataset):
        dataset = tuple(dataset.values())
    columns = dataset if isinstance(dataset, tuple) else (dataset,)
    return bool(columns) and all(isinstance(x, np.ndarray | Array) and x.ndim for x in columns)


def _on_device(leaf: Any, device: str) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUS":
        return leaf.tolist()
    return asarray(leaf, device=device) if hasattr(leaf, "__array__") and not isinstance(leaf, str | bytes) else leaf


def _at_least(least: int, value: Any, name: str) -> int:
    if (number := as_integer(value, name)) < least:
        raise ArgumentError(f"DataLoader: {name} must be {least} or more, not {number}.")
    return number


class DataLoader:
    """Batches of anything with `len` and integer indexing, or of the rows of an array or a tuple or dict of arrays.

    Each pass is an epoch, whose shuffled order depends on `seed` and `.epoch` alone: set `.epoch` to resume a run.
    Without a `seed`, a loader that shuffles draws one from the global random stream when it is made.
    One thread reads up to `prefetch` batches ahead; with 0, the caller's thread reads each when it is asked for.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int | None = None,
        device: str | None = None,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        prefetch: int = 2,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DTypeError(
                f"DataLoader cannot index a {type(dataset).__name__}. Give it __len__ and __getitem__, or pass a list."
            )
        self.dataset, self.shuffle, self.drop_last, self.collate_fn = dataset, shuffle, drop_last, collate_fn
        self.batch_size, self.prefetch = _at_least(1, batch_size, "batch_size"), _at_least(0, prefetch, "prefetch")
        self.seed, self.epoch = None if seed is None else as_integer(seed, "seed"), 0
        self.device = None if device is None else chosen_device(device)
        self._item_count()
        if shuffle:
            self._seed()

    def _seed(self) -> int:
        if self.seed is None:
            high, low = random.current_stream().next_key().tolist()
            self.seed = high << 31 | low >> 1  # It fits an int64, so `pg.save` can store it.
        return self.seed

    def _item_count(self) -> int:
        if not _is_columns(self.dataset):
            return len(self.dataset)
        lengths = [len(column) for column in flatten(self.dataset)[0]]
        if len(set(lengths)) > 1:
            raise ShapeError(f"DataLoader: the arrays have {lengths} rows. Give each one row for each example.")
        return lengths[0]

    def __len__(self) -> int:
        count = self._item_count()
        return count // self.batch_size if self.drop_last else ceil_div(count, self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        count, size, device = self._item_count(), self.batch_size, chosen_device(self.device)
        order = np.arange(count)
        if self.shuffle:
            order = np.random.default_rng([self._seed() % 2**64, self.epoch]).permutation(count)
        self.epoch += 1
        picks = (order[start : start + size] for start in range(0, len(self) * size, size))
        runs_users_code = self.collate_fn is not None or not _is_columns(self.dataset)
        return self._batches(picks, device, random.current_stream().spawn() if runs_users_code else None)

    def _gathered(self, indices: np.ndarray, device: str, stream: random.Stream | None) -> Any:
        dataset, is_columns = self.dataset, _is_columns(self.dataset)

        def at(index: Any) -> Any:
            return map_leaves(lambda column: column[index], dataset) if is_columns else dataset[index]

        if is_columns and self.collate_fn is None:
            return at(indices)
        with default_device(device), random.drawing_from(stream):
            return (self.collate_fn or _collated)([at(index) for index in indices.tolist()])

    def _batches(self, picks: Iterator[np.ndarray], device: str, stream: random.Stream | None) -> Iterator[Any]:
        """A generator, so that dropping it ends the thread. The caller's thread moves each batch to the device."""
        reader = ThreadPoolExecutor(1, thread_name_prefix="parigrad-loader")
        try:
            if self.prefetch:
                waits = (reader.submit(self._gathered, x, device, stream).result for x in picks)
                batches = ahead(waits, self.prefetch)
            else:
                batches = (self._gathered(x, device, stream) for x in picks)
            for batch in batches:
                yield map_leaves(lambda leaf: _on_device(leaf, device), batch)
        finally:
            reader.shutdown(wait=False, cancel_futures=True)


def ahead(waits: Iterator[Callable[[], Any]], count: int) -> Iterator[Any]:
    """The results of jobs, each of which starts when it is drawn, with `count` more always under way."""
    started = deque(itertools.islice(waits, count))
    while started:
        started.extend(itertools.islice(waits, 1))
        yield started.popleft()()
