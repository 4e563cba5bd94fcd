"""`explain`: what a function compiles to."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from parigrad.backends import backend_for
from parigrad.compiler.patterns import fused_ops_in
from parigrad.compiler.plan import Plan, Step
from parigrad.core.sources import source_text
from parigrad.core.text import counted, format_bytes
from parigrad.graph.node import ArrayType
from parigrad.ir.specs import Call, Spec
from parigrad.library.loop.op import ENDLESS
from parigrad.tracing.arguments import call_of
from parigrad.tracing.cache_miss import trace_only
from parigrad.tracing.history import CallHistory
from parigrad.tracing.to_graph import trace_to_graph
from parigrad.transforms.compile import Compiled


def explain(f: Callable[..., Any], *args: Any, code: bool = True, **kwargs: Any) -> None:
    """Prints the kernels of `f(*args)`, what each fused, the planned memory and, with `code`, each kernel's source.

    It also says whether `compile` can replay the function, or must run its Python code at each call, and why;
    and which sizes can change with no new trace. No state changes, and nothing runs but the work on whose
    values a size depends.
    """
    traced = trace_to_graph(f, *args, **kwargs)
    traced.check_one_device("explain")
    reason = traced.reason
    if reason is None and traced.size_reads and trace_only(call_of(f, args, kwargs), CallHistory(None)) is None:
        reason = "what it reads for a shape cannot be a run-time size"
    verdict = _verdict(reason, f.history_of(call_of(f, args, kwargs)) if isinstance(f, Compiled) else None)
    plan, backend = traced.plan(), backend_for(traced.device)
    firsts: dict[Spec, tuple[int, Step]] = {}
    listed = list(_with_depths(plan.steps, 1))
    launches = [step for step, _ in listed if not step.body]
    for step in launches:
        firsts.setdefault(step.spec, (len(firsts), step))
    print(f"{counted(len(launches), 'launch', 'launches')} of {counted(len(firsts), 'kernel')} on {traced.device}")
    for step, depth in listed:
        what = _rounds(step) if step.body else f"kernel {firsts[step.spec][0]}: {summary(step)}"
        print(f"{'  ' * depth}{what}  at {source_text(step.source)}")
    if fused := _fused_ops(plan):
        print(f"fused ops, called or recognised: {fused}")
    inputs, outputs = (sum(array_type.nbytes for array_type in types) for types in (plan.inputs, plan.outputs))
    print(
        f"planned memory: {format_bytes(plan.arena_bytes)} of temporaries, {format_bytes(outputs)} of results, "
        f"{format_bytes(inputs)} of inputs ({len(plan.updated)} updated in place)"
    )
    if lines := dict.fromkeys(source_text(each.source) for each in traced.size_reads):
        print(f"the plan is shown whole, and runs split where the host reads a size: {', '.join(lines)}")
    print(verdict, *_size_notes(f, args, kwargs), sep="\n")
    for number, step in firsts.values():
        if code and not step.on_host:
            print(f"\nsource of kernel {number}:\n{backend.source(step)}")


def _rounds(loop: Step) -> str:
    if not loop.guarded:
        return f"{loop.times} times"
    if loop.times == 1:
        return "if its condition holds"
    return "while its condition holds" + ("" if loop.times == ENDLESS else f", at most {loop.times} times")


def _fused_ops(plan: Plan) -> str:
    """Most of them are decomposed again for fusion, so the kernels do not show their names."""
    from parigrad.compiler.pipeline import UP_TO_PATTERNS, Draft, run_passes

    assert plan.recorded is not None
    counts = Counter(fused_ops_in(run_passes(Draft(*plan.recorded), UP_TO_PATTERNS).graph.nodes()))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


def _verdict(reason: str | None, history: CallHistory | None) -> str:
    """A compiled function's history knows what changed between its calls."""
    if reason is not None:
        return f"Python: runs again at each call, and reuses the plan, for as long as {reason}"
    if history is not None and history.misses > 2:
        cause = ", ".join(history.changed[:3]) or "some state that it reads"
        return f"Python: ran at each of the last {history.misses} calls, because {cause} kept changing"
    inputs = f"; {', '.join(history.inputs)} may change, as inputs of the plan" if history and history.inputs else ""
    return f"Python: replayed, while the state that it read stays the same{inputs}"


def _size_notes(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Until a size has changed, they are on what would happen if the arguments' sizes did."""
    if isinstance(f, Compiled) and (notes := f.size_notes(args, kwargs)):
        return notes
    if any(type(x) is ArrayType for x in args):
        return []
    plain, history = vars(f)["__wrapped__"] if isinstance(f, Compiled) else f, CallHistory(dynamic=True)
    trace_only(call_of(plain, args, kwargs), history)
    return [note.replace("run-time sizes:", "run-time sizes, once they change:") for note in history.size_notes]


def _with_depths(steps: Sequence[Step], depth: int) -> Iterator[tuple[Step, int]]:
    for step in steps:
        yield step, depth
        yield from _with_depths(step.body, depth + 1)


def summary(step: Step) -> str:
    spec = step.spec
    if isinstance(spec, Call):
        extent = " ".join(f"{operand.dtype}{list(operand.shape)}" for operand in spec.operands[:2])
    elif spec.space is None:
        extent = counted(spec.size, "element")
    else:
        outer, length, inner = spec.space[:3]
        extent = f"{counted(outer * inner, 'reduction')} of {counted(length, 'element')}"
    runs = ((name, len(list(run))) for name, run in itertools.groupby(step.ops))
    ops = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs)
    repeats = f", {len(step.arguments)} times" if len(step.arguments) > 1 else ""
    return f"{ops} ({extent}{repeats}{', on the host' if step.on_host else ''})"
