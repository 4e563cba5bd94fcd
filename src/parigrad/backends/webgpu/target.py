"""What the webgpu back end takes from the compiler, and how a step's arguments are bound."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from parigrad.backends.webgpu.adapters import Abilities
from parigrad.backends.webgpu.printer import Arguments
from parigrad.compiler.plan import ALIGNMENT, Region, Step
from parigrad.core.errors import OutOfMemoryError
from parigrad.core.shapes import ceil_div, round_up
from parigrad.core.sizes import hint, maximum, minimum
from parigrad.core.text import format_bytes
from parigrad.ir.gpu.hardware import VECTOR_BYTES, Gpu
from parigrad.ir.specs import Fused, Spec
from parigrad.library.target import Target

_MAILBOX_BYTES = 1024


def _as_gpu(abilities: Abilities) -> Gpu:
    return Gpu(
        abilities.shared_bytes - _MAILBOX_BYTES,
        has_tensor_cores=False,
        max_threads=abilities.threads,
        widens_float16="float16" in abilities.features,
        has_long_indices=False,
        fused_products=False,
    )


def make_target(abilities: Abilities) -> Target:
    return Target(
        "webgpu",
        _as_gpu(abilities),
        features=tuple(sorted(abilities.features)),
        has_float64=False,
        max_arguments=abilities.bindings,
        argument_bytes=abilities.binding_bytes,
        max_loop_trips=abilities.trips,
    )


def _picked_elements(spec: Spec) -> tuple[int, ...]:
    fused, first = (spec, 0) if isinstance(spec, Fused) else (spec.epilogue, len(spec.operands))
    return tuple(first + term.attr for term in (fused.terms if fused else ()) if term.op == "element")


class Window(NamedTuple):
    slot: int
    offset: int
    nbytes: int  # Or as many as its buffer has left.


def bind(
    step: Step, regions: Sequence[Region], abilities: Abilities, whole: Container[int] | None = None
) -> tuple[Arguments, list[Window], list[int]]:
    """The arguments as the printer needs them, the bindings in order, and the bytes that each argument skips.

    With run-time sizes any argument may skip some. The slots in `whole` are then bound from their starts, so that the
    same bind groups serve all sizes.
    """
    skips = [region.address.offset % ALIGNMENT for region in regions]
    starts = [(region.address.slot, region.address.offset - skip) for region, skip in zip(regions, skips, strict=True)]
    most = abilities.binding_bytes
    sizes: dict[tuple[int, int], int] = {}
    for number, (start, region) in enumerate(zip(starts, regions, strict=True)):
        if whole and start[0] in whole:
            sizes[start], skips[number] = most, region.address.offset
        else:
            sizes[start] = maximum(
                sizes.get(start, VECTOR_BYTES), round_up(skips[number] + region.nbytes, VECTOR_BYTES)
            )
    counts = tuple(1 if size <= most else int(ceil_div(size, most)) for size in sizes.values())
    if sum(counts) > abilities.bindings:
        largest = max(map(hint, sizes.values()))
        raise OutOfMemoryError(
            f"out of memory on webgpu: a kernel needs {format_bytes(largest)} in one array, and this "
            f"adapter binds {abilities.bindings} pieces of {format_bytes(most)} in all. Use a smaller batch or model."
        )
    windows = [
        Window(slot, 0 if whole and slot in whole else at + n, minimum(most, size - n))
        for ((slot, at), size), count in zip(sizes.items(), counts, strict=True)
        for n in range(0, count * most, most)
    ]
    numbers = {start: number for number, start in enumerate(sizes)}
    skipping = _picked_elements(step.spec) if whole is None and step.general is None else tuple(range(len(regions)))
    return Arguments(tuple(numbers[start] for start in starts), counts, skipping), windows, skips
