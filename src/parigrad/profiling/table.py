"""A profile as text."""

from collections.abc import Sequence

from parigrad.core.sources import place_text
from parigrad.core.text import printable
from parigrad.profiling.kernels import KernelProfile

_HEADINGS = "time", "share", "calls", "each", "GB/s", "GFLOP/s", "line", "ops", "shapes"
_NUMBERS = _HEADINGS.index("line")
_LONGEST_NAME = 40


def table(kernels: Sequence[KernelProfile], rows: int | None) -> str:
    if not kernels:
        return "No kernel ran. Arrays are lazy: compute them inside the `with` block, as with pg.eval(result)."
    total, devices = sum(kernel.seconds for kernel in kernels), sorted({kernel.device for kernel in kernels})
    shown, rest = kernels[:rows], kernels[len(kernels[:rows]) :]
    cells = [_HEADINGS, *(_cells(kernel, total, names_device=len(devices) > 1) for kernel in shown)]
    if rest:
        seconds, calls = sum(kernel.seconds for kernel in rest), sum(kernel.calls for kernel in rest)
        cells.append((*_amounts(seconds, total, calls), "", "", "", "", _counted(len(rest), "more kernel"), ""))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(cell.rjust(widths[n]) if n < _NUMBERS else cell.ljust(widths[n]) for n, cell in enumerate(row))
        for row in cells
    ]
    counts = f"{_counted(sum(kernel.calls for kernel in kernels), 'call')} of {_counted(len(kernels), 'kernel')}"
    return "\n".join([f"{counts} took {_duration(total)} on {' and '.join(devices)}", *map(str.rstrip, lines)])


def _cells(kernel: KernelProfile, total: float, names_device: bool) -> tuple[str, ...]:
    name = kernel.name if len(kernel.name) <= _LONGEST_NAME else kernel.name[: _LONGEST_NAME - 3] + "..."
    return (
        *_amounts(kernel.seconds, total, kernel.calls),
        _duration(kernel.seconds / kernel.calls),
        _billions(kernel.bytes_per_second),
        _billions(kernel.flops_per_second),
        printable(place_text(kernel.file, kernel.line, kernel.part, short=True)) if kernel.line or kernel.part else "",
        name,
        f"{kernel.shapes} on {kernel.device}" if names_device else kernel.shapes,
    )


def _amounts(seconds: float, total: float, calls: int) -> tuple[str, str, str]:
    return _duration(seconds), f"{seconds / (total or 1):.1%}", f"{calls:,}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _billions(rate: float) -> str:
    return f"{rate / 1e9:,.{0 if rate >= 1e11 else 1 if rate >= 1e9 else 3}f}" if rate else ""
