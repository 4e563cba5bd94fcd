"""Where a change to a kernel can lead. A fault may alter what is stored, but never an address, a bound or a branch."""

import math

from parigrad.core.dtypes import is_float

_READS = ("load", "gather", "load_tiles")
_ADDRESSES = (*_READS, "store", "increment")
# Every thread of a warp or block must come to these, or the GPU may hang.
COLLECTIVE = ("barrier", "warp_shuffle", "ballot", "mma", "load_tiles", "await_copies", "wgmma", "await_products")
_PICKS = ("declare", "get", "select", "lt", "eq", "ne", "or", "larger", "shuffle", "warp_shuffle")


def walk(block):
    """Each instruction, with the block that lists it."""
    for item in block.items:
        yield block, item
        if item.op in ("loop", "if"):
            yield from walk(item.body)


def inside(item):
    return [item, *(inner for _, inner in walk(item.body))] if item.op in ("loop", "if") else [item]


def holds(item, ops):
    return any(inner.op in ops for inner in inside(item))


def written_by(item):
    """The variables and memories that would differ if this statement did not run."""
    written = set()
    for inner in inside(item):
        if inner.op == "set":
            written.add(inner.args[0])
        elif inner.op in ("store", "increment", "copy_async"):
            written.add(inner.attr[0])
    return written


def _steering(item):
    """The operands that decide where an instruction reads or writes, whether it runs, or whether it traps."""
    if item.op in ("loop", "if", "copy_async", "prefetch"):
        return item.args
    if item.op == "wgmma":
        return [arg for arg in item.args if arg.dtype.kind == "i"]
    if item.op in _ADDRESSES:
        return item.args[:1]
    return item.args[1:] if item.op in ("div", "rem") and not is_float(item.dtype) else ()


def steering(kernel):
    """All values, variables and memories on which an address, a bound or a branch depends."""
    sources, pending = {}, []
    for _, item in walk(kernel.body):
        pending += _steering(item)
        if item.op in ("set", "store"):
            sources.setdefault(*written_by(item), []).append(item.args[1])
        elif item.op == "copy_async":
            sources.setdefault(item.attr[0], []).append(item.attr[1])
        else:
            sources.setdefault(item, []).extend([item.attr[0]] if item.op in _READS else item.args)
    found = set(pending)
    while pending:
        fresh = set(sources.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found


def shifts(kernel):
    """The values, variables and scratch by which a softmax finds its maxima. Any shift gives the same function."""
    items, found = [item for _, item in walk(kernel.body)], set()
    for _ in range(3):  # Loops and scratch carry them back to earlier instructions.
        for item in items:
            if item.op == "declare" or (item.op == "store" and item.attr[0].is_shared):
                last = item.args[-1]
                if last in found or (last.op == "const" and last.attr == -math.inf):
                    found |= written_by(item) or {item}
            elif (item.op in _PICKS and found.intersection(item.args)) or (item.op == "load" and item.attr[0] in found):
                found.add(item)
    return found if any(item.op == "sub" and item.args[1] in found for item in items) else set()
