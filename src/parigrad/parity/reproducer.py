"""Writes the kernel or the graph that shows a fault as a script, with its data."""

import base64
import io
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from parigrad.core.devices import as_device
from parigrad.core.text import printable
from parigrad.core.version import __version__
from parigrad.io.atomic import replacing
from parigrad.parity import wording
from parigrad.parity.findings import Evidence, Fault, RecordedGraph
from parigrad.parity.listing import Listing, literal

_MAX_INLINE_BYTES = 32 << 10  # So that the script can still be pasted into a bug report.
_MAX_COMPRESSED_BYTES = 16 << 20  # Floats hardly shrink, and trying is slow.

_SCRIPT = '''\
"""Generates and runs one {subject} in which parigrad {version} found a fault. Exits with 1 while it is there."""

{finding}

{standard_imports}

import numpy as np

import parigrad as pg
{imports}
from parigrad.parity.checking import {checker}

{definition}


def main():
    data = np.load({data})
{arrays}
    report = {check}
    print(report)
    return int(any(fault.kind == {kind} for fault in report.faults))

{inline}
if __name__ == "__main__":
    sys.exit(main())
'''


def write_reproducer(path: Path, fault: Fault, evidence: Evidence | RecordedGraph, device: str) -> None:
    groups = {"inputs": evidence.inputs}
    if isinstance(evidence, RecordedGraph):
        subject, listing = "graph", Listing(RecordedGraph, as_device)
        definition = "\n".join([f"DEVICE = as_device({literal(device)})", *listing.graph(evidence.graph)])
        check = f"check_recording(RecordedGraph(GRAPH, {evidence.updates}, inputs), DEVICE)"
    else:
        groups |= {} if evidence.precise is None else {"precise": evidence.precise}
        subject, listing = "kernel", Listing(Evidence)
        definition = f"KERNEL = {listing.expression(evidence.spec)}"
        options = ", on_host=True" * evidence.on_host + ", precise=precise" * ("precise" in groups)
        check = f"check_kernel(Evidence(KERNEL, inputs{options}), {literal(device)})"
    archive = _archive({f"{name}{n}": x for name, arrays in groups.items() for n, x in enumerate(arrays)})
    is_inline = len(archive) <= _MAX_INLINE_BYTES
    beside = path.parent / f"{path.stem}.data.npz"
    script = _SCRIPT.format(
        version=__version__,
        finding=_comment(fault),
        standard_imports="import base64\nimport io\nimport sys"
        if is_inline
        else "import sys\nfrom pathlib import Path",
        imports="\n".join(listing.imports()),
        subject=subject,
        checker=check.partition("(")[0],
        definition=definition,
        data="io.BytesIO(base64.b64decode(DATA))" if is_inline else f"Path(__file__).with_name({literal(beside.name)})",
        arrays="\n".join(_loading(name, arrays) for name, arrays in groups.items()),
        check=check,
        kind=literal(fault.kind),
        inline=f'\nDATA = "{base64.b64encode(archive).decode()}"\n' if is_inline else "",
    )
    with replacing(path) as draft:
        draft.write_text(script, encoding="utf-8")
        if not is_inline:
            with replacing(beside) as data:
                data.write_bytes(archive)


def _comment(fault: Fault) -> str:
    """No line break survives `printable`, so nothing in it can leave the comment."""
    lines = [f"{fault.kind}: {printable(fault.op)}, at {wording.place(fault)}", f"    {wording.source_line(fault)}"]
    return "\n".join(f"# {line}" for line in [*lines, *textwrap.wrap(printable(fault.detail), 118)] if line.strip())


def _is_numpys_own(values: np.ndarray) -> bool:
    return values.dtype.type.__module__ == "numpy"


def _archive(arrays: dict[str, np.ndarray]) -> bytes:
    """The format has no bfloat16 or float8, so those are stored as their bits."""
    stored: dict[str, Any] = {name: x if _is_numpys_own(x) else x.view(f"u{x.itemsize}") for name, x in arrays.items()}
    save = np.savez_compressed if sum(x.nbytes for x in arrays.values()) <= _MAX_COMPRESSED_BYTES else np.savez
    save(file := io.BytesIO(), **stored)
    return file.getvalue()


def _loading(name: str, arrays: list[np.ndarray]) -> str:
    lines = [f"    {name} = ["]
    for number, values in enumerate(arrays):
        view = "" if _is_numpys_own(values) else f".view({literal(values.dtype)})"
        first = ", ".join(str(value) for value in values.flat[:3]) + ", ..." * (values.size > 3)
        lines.append(f'        data["{name}{number}"]{view},  # {values.size} of {values.dtype}: {first}')
    return "\n".join([*lines, "    ]"])
