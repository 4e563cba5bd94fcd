"""Writes docs/support.md, by planning each op's samples for each back end. It needs no device."""

import textwrap
from pathlib import Path

from parigrad import library
from parigrad.backends.cpu import target as cpu
from parigrad.backends.cuda import target as cuda
from parigrad.backends.webgpu import target as webgpu
from parigrad.backends.webgpu.adapters import OPTIONAL_FEATURES, Abilities
from parigrad.compiler.lower import lower
from parigrad.core.devices import CPU
from parigrad.core.dtypes import ALL_DTYPES, COMPLEXES, FLOATS, INTEGERS, DType, as_dtype
from parigrad.core.host import InstructionSet
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import OPS, Op
from parigrad.graph.schema import REQUIRED
from parigrad.ir.specs import Call
from parigrad.library.target import Target
from parigrad.ops.complex import ON_PAIRS
from parigrad.ops.complex_forms import takes_complex
from parigrad.ops.sources import placeholder

PAGE = Path(__file__).parent.parent / "docs" / "support.md"
TARGETS = {
    "cpu": cpu.make_target(InstructionSet("x86_64-unknown-linux-gnu", "x86-64-v3", "", 8, 16), threads=4),
    "cuda": cuda.make_target("sm_86"),
    "webgpu": webgpu.make_target(
        Abilities(
            features=frozenset(OPTIONAL_FEATURES),
            bindings=16,
            binding_bytes=1 << 30,
            shared_bytes=32 << 10,
            threads=256,
            grid=65535,
            trips=None,
        )
    ),
}
HEAD = """\
# Ops by dtype and device

Every op runs on every device, in each dtype that it accepts. This page says how.

| Word | Meaning |
|---|---|
| kernel | The device runs it: as part of a fused kernel, as a kernel of its own, or in the vendor's library. |
| composed | Its decomposition into simpler ops is used. Those are fused, and all run on the device. |
| host | It, or a part of it, runs in NumPy on the host. That is slow, and `pg.stats().host_fallbacks` counts it. |

Two words, as in "kernel or composed", mean that shapes or attributes decide. A matmul with a single row or column is
composed, for example, and so is attention whose heads are too wide for the GPU's shared memory. A `cast` is listed by
the dtype that it reads, and on webgpu goes to the host only to make float64.

These are the compiler's ops, from which the public functions and all derivatives are made. The cuda column is for a GPU
with tensor cores and 99 KiB of shared memory, and the webgpu column for an adapter with 16 bindings, 32 KiB of shared
memory and every optional feature. `pg.explain` shows what one function becomes on your own device.

`python scripts/support_page.py` generates this page, by planning the samples of each op for each back end.
"""
SIGNATURES = """
## Operands and attributes

A [graph file](graphs.md#the-file-format) holds these ops as they are. A question mark follows what is optional.

| Ops | Operands | Attributes |
|---|---|---|"""


def route(op: Op, types: list[ArrayType], attrs: dict[str, object], target: Target) -> str:
    inputs = [placeholder(array_type, CPU) for array_type in types]
    steps = lower(ClosedGraph(inputs, op.all(*inputs, **attrs)), target).steps
    if any(step.on_host for step in steps):
        return "host"
    has_own = any(isinstance(step.spec, Call) and step.spec.op == op.name for step in steps)
    is_rewritten = op.complex_form is not None and types[0].dtype in COMPLEXES
    return "kernel" if (has_own or op.decomposition is None) and not is_rewritten else "composed"


def routes(op: Op, dtype: DType) -> tuple[str, ...]:
    """For each target, the routes that the op's samples take. Empty ones take none."""
    drawn = [(sample.inputs(dtype), sample.attrs) for sample in op.samples]
    calls = [
        ([ArrayType(x.shape, as_dtype(x.dtype)) for x in xs], attrs) for xs, attrs in drawn if all(x.size for x in xs)
    ]
    taken = [{route(op, types, attrs, target) for types, attrs in calls} for target in TARGETS.values()]
    return tuple(" or ".join(word for word in ("kernel", "composed", "host") if word in words) for words in taken)


def named(dtypes: list[DType]) -> str:
    if len(dtypes) == len(ALL_DTYPES):
        return "all"
    names = [dtype.name for dtype in dtypes]
    for label, group in (("floats", FLOATS), ("integers", INTEGERS), ("complex", COMPLEXES)):
        if set(group) <= set(dtypes):
            names = list(dict.fromkeys(label if name in map(str, group) else name for name in names))
    return ", ".join(names)


def signatures() -> list[str]:
    """One row for the ops that take the same operands and attributes."""
    groups: dict[str, list[str]] = {}
    for name, op in sorted(OPS.items()):
        attrs = [f"`{key}`{'?' * (x.default is not REQUIRED)}" for key, x in op.attrs.items() if x.is_stored]
        if op.is_stored and all(x.is_stored or x.default is not REQUIRED for x in op.attrs.values()):
            groups.setdefault(f"{op.operands} | {', '.join(attrs)}", []).append(f"`{name}`")
    return [f"| {', '.join(names)} | {signature} |" for signature, names in groups.items()]


def page() -> str:
    library.load("op")
    lines = [HEAD, f"| Op | Dtypes | {' | '.join(TARGETS)} |", "|---" * (2 + len(TARGETS)) + "|"]
    for name, op in sorted(OPS.items()):
        rows: dict[tuple[str, ...], list[DType]] = {}
        for dtype in ALL_DTYPES if op.samples and op is not ON_PAIRS else ():
            if takes_complex(op) if dtype in COMPLEXES else dtype in op.dtypes:
                rows.setdefault(routes(op, dtype), []).append(dtype)
        lines += [f"| `{name}` | {named(dtypes)} | {' | '.join(cells)} |" for cells, dtypes in rows.items()]
    rest = ", ".join(f"`{name}`" for name, op in sorted(OPS.items()) if op.decomposition is not None and not op.samples)
    lines += ["", textwrap.fill(f"Not listed are the ops that only transforms make: {rest}.", 120), SIGNATURES]
    return "\n".join([*lines, *signatures(), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
