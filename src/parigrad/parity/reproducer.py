"""Writes the ops that show a fault as a script, with their data."""

import base64
import io
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parigrad.compiler.graph import Graph
from parigrad.core.text import printable
from parigrad.io.atomic import replacing
from parigrad.parity import wording
from parigrad.parity.findings import Fault
from parigrad.parity.listing import Listing, literal

_MOST_INLINE_BYTES = 32 << 10  # So that the script can still be pasted into a bug report.

_SCRIPT = '''\
"""Reproduces a fault that parigrad {version} found. Exits with 1 while it is there, and with 0 once it is cured.

To try another device, name it: python SCRIPT cpu
"""

{finding}

{standard_imports}

import numpy as np

import parigrad as pg
{imports}

{functions}


def main(device={device}):
    data = np.load({data})
    with pg.default_device(device):
        report = pg.check(
            suspect,
{arguments}
            device=device,
        )
    print(report)
    return int(any(fault.kind == {kind} for fault in report.faults))

{inline}
if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
'''


class Excerpt(NamedTuple):
    """Ops that show a fault, and a value for each of their inputs."""

    graph: Graph
    values: Sequence[np.ndarray]


def write_reproducer(path: Path, excerpt: Excerpt, fault: Fault) -> None:
    from parigrad import __version__

    used = set(excerpt.graph.nodes())
    given = [(node, x) for node, x in zip(excerpt.graph.inputs, excerpt.values, strict=True) if node in used]
    listing = Listing()
    listing.function("suspect", [node for node, _ in given], excerpt.graph.outputs)
    arrays = {f"x{number}": np.asarray(values).reshape(node.shape) for number, (node, values) in enumerate(given)}
    archive = _archive(arrays)
    is_inline = len(archive) <= _MOST_INLINE_BYTES
    beside = path.parent / f"{path.stem}.data.npz"
    script = _SCRIPT.format(
        version=__version__,
        finding=_comment(fault),
        standard_imports="import base64\nimport io\nimport sys"
        if is_inline
        else "import sys\nfrom pathlib import Path",
        imports="".join(f"{line}\n" for line in listing.imports()),
        functions="\n\n\n".join(listing.functions),
        device=literal(str(excerpt.graph.outputs[0].device)),
        data="io.BytesIO(base64.b64decode(DATA))" if is_inline else f"Path(__file__).with_name({literal(beside.name)})",
        arguments="\n".join(f"{' ' * 12}{_argument(name, values)}" for name, values in arrays.items()),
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
    stored: dict = {name: x if _is_numpys_own(x) else x.view(f"u{x.itemsize}") for name, x in arrays.items()}
    np.savez_compressed(file := io.BytesIO(), **stored)
    return file.getvalue()


def _argument(name: str, values: np.ndarray) -> str:
    view = "" if _is_numpys_own(values) else f".view({literal(values.dtype)})"
    return f'pg.asarray(data["{name}"]{view}),  # {values.dtype}{list(values.shape)}'
