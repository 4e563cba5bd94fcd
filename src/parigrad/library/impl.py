"""The implementations of ops, which each op's cpu.py and gpu.py register, and the choice among them."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from parigrad import library
from parigrad.core.cache import LruCache
from parigrad.core.dtypes import is_float
from parigrad.core.errors import DeviceError
from parigrad.core.sizes import Assumptions, Values, without_guards
from parigrad.graph.op import OPS, Node, Op
from parigrad.ir.kernel import Kernel
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Assumed, Call, Fused, Spec
from parigrad.library.target import Target

Family: TypeAlias = Literal["cpu", "gpu"]


class Impl(NamedTuple):
    """One way to run an op on processors or on GPUs.

    `build(call, hardware)` gives its kernel, for a `Processor` or a `Gpu`. A vendor's library has no `build`: the back
    end calls it, and it is offered only to targets that list its `name` among their libraries.
    `supports(node, target)` is asked when the node is legalized, and again when its launch is described.
    """

    op: str
    family: Family
    build: Callable[[Call, Any], Kernel] | None
    name: str = ""  # It tells apart the implementations of one op for one family.
    priority: int = 0  # The highest is asked first.
    supports: Callable[[Node, Target], bool] = lambda node, target: True
    # Whether it takes the operand at this position in this layout. If not, the operand is first copied.
    reads_layout: Callable[[Node, int, Layout], bool] = lambda node, position, layout: True
    # Whether it gives the same bits on every device, as exact mode requires. For an op that only lowering makes, the
    # lowering rule sees to that.
    is_reproducible: bool = False
    # Whether its result may lie over its first operand. Where it does, the call has the attribute `in_place`.
    works_in_place: bool = False
    takes_epilogue: bool = False  # Whether elementwise ops on its result can run in its kernel.
    epilogue_row_tile: int | None = None  # The epilogue can also sum the columns of each tile of so many rows.


_IMPLS: dict[tuple[str, Family], list[Impl]] = {}
_unloaded: LruCache[tuple[Spec, Target], Kernel] = LruCache(128)  # Built for their assumptions, and soon printed.
# The tests put `ir.verifier.verify_kernel` here.
verify_kernel: Callable[[Kernel, bool], None] | None = None


def define_impl(op: Op | str, family: Family, build: Callable[[Call, Any], Kernel] | None, **facts: Any) -> Impl:
    """It replaces any of the same name. An op that only lowering makes is given by name, as lowering imports this."""
    impl = Impl(op if isinstance(op, str) else op.name, family, build, **facts)
    others = [other for other in _IMPLS.get((impl.op, family), ()) if other.name != impl.name]
    _IMPLS[impl.op, family] = sorted([*others, impl], key=lambda each: (-each.priority, each.name))
    return impl


def impls_of(op: str, family: Family) -> list[Impl]:
    library.load(family)
    return _IMPLS.get((op, family), [])


def family_of(target: Target) -> Family:
    return "cpu" if target.gpu is None else "gpu"


def needs_order(node: Node) -> bool:
    """Whether the op must become the same arithmetic on every target and in every layout. Integers never round."""
    return node.exact and is_float((node.results or [node.type])[0].dtype)


def choose_impl(node: Node, target: Target, with_epilogue: bool = False) -> Impl | None:
    """The first implementation that supports the node on this target."""
    for impl in impls_of(node.op.name, family_of(target)):
        if (impl.build is None and impl.name not in target.libraries) or (with_epilogue and not impl.takes_epilogue):
            continue
        if not impl.is_reproducible and impl.op in OPS and needs_order(node):
            continue
        if impl.supports(node, target):
            return impl
    return None


def build_kernel(spec: Spec, target: Target) -> Kernel:
    """The IR of a fused kernel, or of a call that is not a vendor's."""
    if spec.assumed is None:
        return _verified(spec, target)
    if (kernel := _unloaded.pop((spec, target))) is not None:
        return kernel
    with Assumptions(spec.assumed.values).active():
        return _verified(spec._replace(assumed=None), target)


def with_assumptions(spec: Spec, target: Target, values: Values) -> Spec:
    """A spec that has run-time sizes, with what its template assumes of them when they have these values."""
    with (assumptions := Assumptions(values)).active():
        kernel = _verified(spec, target)
    spec = spec._replace(assumed=Assumed(assumptions.conditions, values))
    _unloaded.put((spec, target), kernel, 1)
    return spec


def _verified(spec: Spec, target: Target) -> Kernel:
    kernel = _built(spec, target)
    if verify_kernel is not None:
        with without_guards():
            verify_kernel(kernel, target.gpu is not None)
    return kernel


def _built(spec: Spec, target: Target) -> Kernel:
    if isinstance(spec, Fused):
        return _fused_template(target)(spec, target.hardware)
    for impl in impls_of(spec.op, family_of(target)):
        if impl.name == spec.impl and impl.build is not None:
            return impl.build(spec, target.hardware)
    raise DeviceError(
        f"{spec.op}: no kernel{f' named {spec.impl}' * bool(spec.impl)} is registered for {target.kind}. "
        "Import the module that defines it, or plan the graph anew for this device."
    )


def _fused_template(target: Target) -> Callable[[Fused, Any], Kernel]:
    """Imported here, so that a process whose kernels are all on disk loads no template."""
    if target.gpu is None:
        from parigrad.ir.cpu import fused as on_cpu

        return on_cpu.fused_kernel
    from parigrad.ir.gpu import fused as on_gpu

    return on_gpu.fused_kernel
