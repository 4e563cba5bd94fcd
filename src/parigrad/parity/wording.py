"""The words that the table, the page and the reproducer share. All that comes from users passes `printable` here."""

import itertools
import linecache
import math
from collections.abc import Sequence

from parigrad.core.sources import place_text
from parigrad.core.text import counted, printable
from parigrad.parity.findings import Fault, KernelCheck

_MAX_LINE_CHARACTERS = 200


def verdict(device: str, kernels: Sequence[KernelCheck], faults: Sequence[Fault]) -> str:
    found = counted(len(faults), "fault") if faults else "No fault"
    return f"{found} in {counted(len(kernels), 'kernel')} on {printable(device)}"


def op_list(ops: Sequence[str]) -> str:
    runs = ((name, len(list(run))) for name, run in itertools.groupby(ops))
    return printable(", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs))


def place(found: Fault | KernelCheck, short: bool = False) -> str:
    return printable(place_text(found.file, found.line, found.part, short))


def source_line(found: Fault | KernelCheck) -> str:
    """Empty if the file cannot be read."""
    if not found.line:  # The file may be a whole ONNX model.
        return ""
    return printable(shortened(linecache.getline(found.file, found.line).strip(), _MAX_LINE_CHARACTERS), keep="\t")


def headline(fault: Fault) -> str:
    among = f" (shown by {op_list(fault.ops)})" if len(fault.ops) > 1 else ""
    return f"{printable(fault.op)} in kernel {fault.kernel}{among}"


def number(value: float) -> str:
    return f"{value:.1e}" if value and math.isfinite(value) else f"{value:.0f}"


def share(value: float) -> str:
    return f"{value:.2f}" if value < 1000 else number(value)


def figures(kernel: KernelCheck) -> tuple[str, str, str]:
    """Its error, share of the bound, and drift."""
    return (number(kernel.error), share(kernel.share_of_bound), number(kernel.drift)) if kernel.has_run else ("-",) * 3


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
