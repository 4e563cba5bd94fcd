"""A report as plain text for a terminal."""

import math
from collections.abc import Sequence

from parigrad.core.text import counted, printable
from parigrad.parity import wording
from parigrad.parity.findings import Fault, KernelCheck

_MAX_ROWS, _MAX_FAULTS = 20, 5
_HEADINGS = ("kernel", "error", "of bound", "drift", "fault", "ops", "outputs", "line")
_NUMBERS = 4  # The first columns, which are set to the right.


def table(device: str, kernels: Sequence[KernelCheck], faults: Sequence[Fault]) -> str:
    """The verdict comes last, where the eye lands."""
    kinds = {fault.kernel: fault.kind for fault in reversed(faults)}
    chosen = _most_telling(kernels, faults)
    rows = [_row(number, kernels[number], kinds.get(number, "")) for number in chosen]
    lines = [*_aligned([_HEADINGS, *rows]), ""] if rows else []
    if left := len(kernels) - len(chosen):
        lines.insert(-1, f"and {counted(left, 'other kernel')}, which the HTML page lists")
    for fault in faults[:_MAX_FAULTS]:
        lines += [*describe(fault), ""]
    if faults[_MAX_FAULTS:]:
        lines += [f"and {counted(len(faults) - _MAX_FAULTS, 'later fault')}", ""]
    return "\n".join([*lines, wording.verdict(device, kernels, faults) + "."])


def describe(fault: Fault) -> list[str]:
    below = wording.source_line(fault), printable(fault.detail)
    return [f"{fault.kind}: {wording.headline(fault)}, at {wording.place(fault)}", *(f"    {x}" for x in below if x)]


def _most_telling(kernels: Sequence[KernelCheck], faults: Sequence[Fault]) -> list[int]:
    """Those with faults, then those nearest their bounds, in the program's order."""
    shares = [math.inf if math.isnan(kernel.share_of_bound) else kernel.share_of_bound for kernel in kernels]
    nearest = sorted(range(len(kernels)), key=lambda number: -shares[number])
    faulty = [fault.kernel for fault in faults if 0 <= fault.kernel < len(kernels)]
    return sorted(list(dict.fromkeys(faulty + nearest))[:_MAX_ROWS])


def _row(number: int, kernel: KernelCheck, kind: str) -> tuple[str, ...]:
    return (
        str(number),
        *wording.figures(kernel),
        kind,
        wording.shortened(wording.op_list(kernel.ops), 32),
        wording.shortened(printable(kernel.outputs), 22),
        wording.place(kernel, short=True),
    )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column < _NUMBERS else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
