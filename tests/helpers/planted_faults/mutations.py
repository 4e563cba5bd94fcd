"""Six kinds of fault, as edits of a kernel's IR.

Each kind yields its sites in any kernel. Code is only ever skipped, or made to compute other data, so a faulty kernel
touches no memory that the sound one does not, and ends if that one does.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes

from parigrad.core.dtypes import bfloat16, bool_, float16, float32, is_float, unsigned_like
from parigrad.ir.kernel import Builder, Value
from parigrad.ir.low_precision import rounded
from planted_faults.flow import COLLECTIVE, holds, shifts, steering, walk, written_by


class Site(NamedTuple):
    what: str
    changes: set  # The values, variables and memories that the edit alters at first hand.
    edit: Callable  # Takes a random generator. It edits the kernel in place, or gives a new one.


def _insert(block, before, compute, *operands):
    """Puts the instructions of `compute(*operands)` ahead of an instruction, and gives their result."""
    old = before.builder
    builder = Builder(old.index_dtype, old.native_narrowing, old.native_widening, old.fused_products)
    builder.count = old.count
    real = {Value(builder, "operand", (), x.dtype, x.lanes, None, builder.blocks[0]): x for x in operands}
    result = compute(*real)
    for item in builder.blocks[0].items:
        item.args = tuple(real.get(arg, arg) for arg in item.args)
    place, old.count = block.items.index(before), builder.count
    block.items[place:place] = builder.blocks[0].items
    return result


def _rewrite(block, item, position, compute, *others):
    """Passes one operand of an instruction through `compute`."""
    value = _insert(block, item, compute, item.args[position], *others)
    item.args = (*item.args[:position], value, *item.args[position + 1 :])


def _swapped_operands(kernel, outputs):
    """Never those of a commutative op, which is the same function either way."""

    def swap(item, rng):
        item.args = (*item.args[:-2], item.args[-1], item.args[-2])

    for _, item in walk(kernel.body):
        if item.op in ("sub", "div", "fma", "select", "lt", "le") and is_float(item.args[-1].dtype):
            yield Site(f"the last two operands of {item.op} are swapped", {item}, partial(swap, item))


def _move_bound(block, loop, position, compute, rng):
    _rewrite(block, loop, position, compute)
    loop.body.guarded = True  # It may now run no times.


def _loops(kernel):
    """Not those that wait for asynchronous copies, of which the last would outlive its block."""
    return [(block, x) for block, x in walk(kernel.body) if x.op == "loop" and not holds(x, ("await_copies",))]


def _is_index_test(item):
    return item.op in ("lt", "le") and item.args[0].dtype.kind == "i"


def _bounds_off_by_one(kernel, outputs):
    """Loops and guards only ever shrink. A mask on data may also grow."""

    def tighten(block, guard, test, rng):
        stricter = _insert(block, guard, lambda a, b: a.builder.apply(test.op, a + 1, b), *test.args)
        _rewrite(block, guard, 0, lambda old, new: old & new, stricter)

    def move_mask(block, test, rng):
        _rewrite(block, test, 1, lambda bound: bound + rng.choice([-1, 1]))

    def tests_of(condition):
        if condition.op == "and" and condition.dtype is bool_:
            return [test for arg in condition.args for test in tests_of(arg)]
        return [condition] if _is_index_test(condition) else []

    for block, loop in _loops(kernel):
        changes, step = written_by(loop), loop.attr[0]
        yield Site("a loop starts a trip late", changes, partial(_move_bound, block, loop, 0, lambda x, n=step: x + n))
        yield Site("a loop ends a trip early", changes, partial(_move_bound, block, loop, 1, lambda x, n=step: x - n))
    for block, item in walk(kernel.body):
        if item.op == "if" and not holds(item, COLLECTIVE):
            for test in tests_of(item.args[0]):
                yield Site("a guard shuts one out", written_by(item), partial(tighten, block, item, test))
        elif _is_index_test(item):
            yield Site("a mask's bound is one out", {item}, partial(move_mask, block, item))


def _remove(block, item, rng):
    block.items.remove(item)


def _dropped_tails(kernel, outputs):
    """The last task, a loop's ragged last trip, or the last of several statements that fill a memory or a total."""
    if kernel.programs > 1:
        yield Site(
            "the last task is not run",
            set(outputs),
            lambda rng: dataclasses.replace(kernel, programs=kernel.programs - 1),
        )
    for block, loop in _loops(kernel):
        if (step := loop.attr[0]) > 1 and not holds(loop, COLLECTIVE):
            rounded_down = partial(_move_bound, block, loop, 1, lambda stop, n=step: stop - (n - 1))
            if not all(x.op == "const" for x in loop.args) or (loop.args[1].attr - loop.args[0].attr) % step:
                yield Site("a loop leaves out its ragged last trip", written_by(loop), rounded_down)
    writers = {}
    for block, item in walk(kernel.body):
        if item.op in ("store", "set"):
            writers.setdefault(*written_by(item), []).append((block, item))
    for target, (*earlier, (block, last)) in writers.items():
        if earlier and is_float(target.dtype):
            yield Site(f"the last {last.op} of several is left out", {target}, partial(_remove, block, last))


def _adds_to(value, target):
    """Whether a value is the old contents of a variable or memory, perhaps rescaled, plus something."""
    pending = [value] if value.op in ("add", "fma", "mma") else []
    seen = set()
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        if (item.op == "get" and item.args[0] is target) or (item.op == "load" and item.attr[0] is target):
            return True
        if item.op in ("add", "fma", "mma"):
            pending += item.args
    return False


def _narrow_accumulators(kernel, outputs):
    def narrow(updates, dtype, rng):
        for block, item in updates:
            _rewrite(block, item, 1, lambda total: rounded(total, dtype))

    totals = {}
    for block, item in walk(kernel.body):
        if item.op in ("set", "store") and item.args[1].dtype is float32:
            (target,) = written_by(item)
            if _adds_to(item.args[1], target):
                totals.setdefault(target, []).append((block, item))
    for target, updates in totals.items():
        for dtype in (bfloat16, float16):
            yield Site(f"a total is kept in {dtype}", {target}, partial(narrow, updates, dtype))


def _missing_barriers(kernel, outputs):
    written = set().union(*map(written_by, kernel.body.items))
    memories = {target for target in written if not isinstance(target, Value)}
    for block, item in walk(kernel.body):
        if item.op == "barrier":
            yield Site("a barrier is missing", memories, partial(_remove, block, item))


def _wrong_elements(kernel, outputs):
    """One element is zero, or has one bit flipped: any but the lower half of the fraction, where rounding shows."""

    def spoil(memory, rng):
        element, kind = rng.randrange(outputs[memory]), unsigned_like(memory.storage)
        bit = rng.randrange((ml_dtypes.finfo(memory.dtype).nmant + 1) // 2, 8 * kind.itemsize)
        is_zeroed = rng.random() < 0.25

        def spoiled(value, place):
            bits, places = value.bitcast(kind), place + value.builder.lane_numbers(value.lanes)
            return (
                places.equals(element).select(bits & 0 if is_zeroed else bits ^ (1 << bit), bits).bitcast(value.dtype)
            )

        for block, item in list(walk(kernel.body)):
            if item.op == "store" and item.attr[0] is memory:
                _rewrite(block, item, 1, spoiled, item.args[0])

    for memory in outputs:
        if is_float(memory.dtype):
            yield Site("one element is wrong", {memory}, partial(spoil, memory))


KINDS = {
    "swapped_operand": _swapped_operands,
    "off_by_one_bound": _bounds_off_by_one,
    "dropped_tail": _dropped_tails,
    "narrow_accumulator": _narrow_accumulators,
    "missing_barrier": _missing_barriers,
    "wrong_element": _wrong_elements,
}


def sites(kind, kernel, step):
    """The places in a step's kernel where this kind of fault can safely go, and would be one.

    A kernel that writes integers has none, since later kernels may trust those as indices.
    """
    written = list(zip(kernel.arguments, step.arguments[0], strict=True))[step.input_count :]
    outputs = {memory: region.nbytes // memory.dtype.itemsize for memory, region in written}
    if not all(is_float(memory.dtype) or memory.dtype is bool_ for memory in outputs):
        return []
    steered, free = steering(kernel), shifts(kernel)
    return [site for site in KINDS[kind](kernel, outputs) if not site.changes & steered and site.changes - free]
