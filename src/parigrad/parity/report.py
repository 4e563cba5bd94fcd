"""What `pg.check` gives."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from parigrad.core.errors import StateError
from parigrad.io.atomic import replacing
from parigrad.parity import wording
from parigrad.parity.findings import Fault, KernelCheck
from parigrad.parity.table import table


class Report:
    """A record for each kernel that ran, and the faults among them. Print it for a table."""

    def __init__(self, device: str, kernels: Sequence[KernelCheck], faults: Sequence[Fault]) -> None:
        self.device, self.kernels, self.faults = str(device), list(kernels), list(faults)
        self._first_faults_device = self.device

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

    def write_json(self, path: str | os.PathLike[str]) -> None:
        """Writes the faults and the kernels, without their data and code. A figure that is not finite is null."""
        faults, kernels = [*map(_fields, self.faults)], [*map(_fields, self.kernels)]
        content = {"device": self.device, "ok": self.ok, "faults": faults, "kernels": kernels}
        with replacing(Path(path)) as draft:
            draft.write_text(json.dumps(content, allow_nan=False) + "\n", encoding="ascii")

    def write_reproducer(self, path: str | os.PathLike[str]) -> None:
        """Writes a script that exits with 1 for as long as the first fault is there.

        It holds its own data, unless that is large: `NAME.py` then has `NAME.data.npz` beside it.
        """
        from parigrad.parity.reproducer import write_reproducer

        if (fault := self.first_fault) is None or fault.evidence is None:
            raise StateError("this report has no fault to reproduce. Call write_reproducer only if report.ok is false.")
        write_reproducer(Path(path), fault, fault.evidence, self._first_faults_device)

    def __str__(self) -> str:
        return table(self.device, self.kernels, self.faults)

    def __repr__(self) -> str:
        fault = self.first_fault
        first = "" if fault is None else f", first {fault.kind}: {wording.headline(fault)}, at {wording.place(fault)}"
        return f"<Report: {wording.verdict(self.device, self.kernels, self.faults)}{first}>"


def _fields(found: Fault | KernelCheck) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in vars(found).items()
        if name not in ("evidence", "code")
    }


def joined(reports: Sequence[Report]) -> Report:
    """The reports of plans that ran one after another, as one."""
    whole = Report(" and ".join(dict.fromkeys(report.device for report in reports)), [], [])
    for report in reports:
        if whole.ok:
            whole._first_faults_device = report._first_faults_device
        whole.faults += [dataclasses.replace(x, kernel=x.kernel + len(whole.kernels)) for x in report.faults]
        whole.kernels += report.kernels
    return whole
