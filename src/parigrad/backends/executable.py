"""A plan together with the object code of its kernels, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from parigrad.compiler.plan import Plan
from parigrad.core.sizes import Conditions
from parigrad.ir.specs import Spec


class KernelCode(NamedTuple):
    """All that loading and launching a kernel takes, so that its IR need not be built again."""

    binary: str  # The key of its object file, cubin or shader in the disk cache. Executables share those.
    name: str
    programs: int
    threads: int
    shared_memory_bytes: int
    sizes: tuple[int, ...] = ()  # These, the programs and a processor's shared memory may be known only at run time.


# By keys of the back end's own, each of which says all that a kernel is made from.
KernelTable: TypeAlias = dict[Any, KernelCode]


@dataclass(eq=False)
class NativeExecutable:
    """A back end fills in `kernels` as it loads the plan's steps."""

    plan: Plan
    kernels: KernelTable = field(default_factory=dict)


@dataclass(eq=False)
class SizedExecutable:
    """The same for a graph with run-time sizes. It grows as sizes arrive for which nothing in it holds."""

    plans: list[tuple[Conditions, Plan]] = field(default_factory=list)
    variants: dict[Spec, list[Spec]] = field(default_factory=dict)  # Each spec, with the assumptions of its kernels.
    kernels: KernelTable = field(default_factory=dict)
