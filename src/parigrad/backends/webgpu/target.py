"""What the webgpu back end takes from the compiler, and how a step's arguments are bound."""

from collections.abc import Sequence
from typing import NamedTuple

from parigrad.backends.webgpu.adapters import Abilities
from parigrad.backends.webgpu.printer import Arguments
from parigrad.compiler.plan import ALIGNMENT, Region
from parigrad.core.errors import OutOfMemoryError
from parigrad.core.shapes import ceil_div, round_up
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


class Window(NamedTuple):
    slot: int
    offset: int
    nbytes: int


def bind(spec: Spec, regions: Sequence[Region], abilities: Abilities) -> tuple[Arguments, list[Window], list[int]]:
    """The arguments as the printer needs them, the bindings in order, and the bytes that each argument skips."""
    skips = [region.address.offset % ALIGNMENT for region in regions]
    starts = [(region.address.slot, region.address.offset - skip) for region, skip in zip(regions, skips, strict=True)]
    sizes: dict[tuple[int, int], int] = {}
    for start, skip, region in zip(starts, skips, regions, strict=True):
        sizes[start] = max(sizes.get(start, 0), round_up(skip + region.nbytes, VECTOR_BYTES))
    most = abilities.binding_bytes
    counts = tuple(ceil_div(size, most) for size in sizes.values())
    if sum(counts) > abilities.bindings:
        raise OutOfMemoryError(
            f"out of memory on webgpu: a kernel needs {format_bytes(max(sizes.values()))} in one array, and this "
            f"adapter binds {abilities.bindings} pieces of {format_bytes(most)} in all. Use a smaller batch or model."
        )
    windows = [
        Window(slot, at + n, min(most, size - n)) for (slot, at), size in sizes.items() for n in range(0, size, most)
    ]
    numbers = {start: number for number, start in enumerate(sizes)}
    fused, first = (spec, 0) if isinstance(spec, Fused) else (spec.epilogue, len(spec.operands))
    skipping = tuple(first + term.attr for term in (fused.terms if fused else ()) if term.op == "element")
    return Arguments(tuple(numbers[start] for start in starts), counts, skipping), windows, skips
