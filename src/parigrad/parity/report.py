"""What `pg.check` gives."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from parigrad.core.errors import StateError
from parigrad.io.atomic import replacing
from parigrad.parity import wording
from parigrad.parity.findings import Fault, KernelCheck
from parigrad.parity.reproducer import Excerpt, write_reproducer
from parigrad.parity.table import table


class Report:
    """A record for each kernel that ran, and the faults among them. Print it for a table."""

    def __init__(
        self,
        device: str,
        kernels: Sequence[KernelCheck],
        faults: Sequence[Fault],
        reproducer: Excerpt | Callable[[], Excerpt] | None = None,
    ) -> None:
        self.device, self.kernels, self.faults = str(device), list(kernels), list(faults)
        self._reproducer = reproducer

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        """Or `assert pg.check(f, x)` could never fail."""
        return self.ok

    @property
    def first_fault(self) -> Fault | None:
        return self.faults[0] if self.faults else None

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page, which needs no network: the error along the program, and each kernel's source."""
        from parigrad.parity.page import page

        with replacing(Path(path)) as draft:
            draft.write_text(page(self.device, self.kernels, self.faults), encoding="utf-8")

    def write_reproducer(self, path: str | os.PathLike[str]) -> None:
        """Writes a script that exits with 1 for as long as the first fault is there.

        It holds its own data, unless that is large: `NAME.py` then has `NAME.data.npz` beside it.
        """
        if not self.faults or self._reproducer is None:
            raise StateError("this report has no fault to reproduce. Call write_reproducer only if report.ok is false.")
        excerpt = self._reproducer() if callable(self._reproducer) else self._reproducer
        write_reproducer(Path(path), excerpt, self.faults[0])

    def __str__(self) -> str:
        return table(self.device, self.kernels, self.faults)

    def __repr__(self) -> str:
        fault = self.first_fault
        first = "" if fault is None else f", first {fault.kind}: {wording.headline(fault)}, at {wording.place(fault)}"
        return f"<Report: {wording.verdict(self.device, self.kernels, self.faults)}{first}>"

    def _extend(self, later: "Report") -> None:
        """Adds the kernels of a plan that ran afterwards."""
        if not self.faults:
            self._reproducer = later._reproducer if later.faults else None
        self.faults += [dataclasses.replace(x, kernel=x.kernel + len(self.kernels)) for x in later.faults]
        self.device = ", ".join(dict.fromkeys([*(self.device.split(", ") if self.kernels else []), later.device]))
        self.kernels += later.kernels
