"""A plan together with the object code of its kernels, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from parigrad.compiler.plan import Plan


class KernelCode(NamedTuple):
    """All that loading and launching a kernel takes, so that its IR need not be built again."""

    binary: str  # The key of its object file, cubin or shader in the disk cache. Executables share those.
    name: str
    programs: int
    threads: int
    shared_memory_bytes: int


# By keys of the back end's own, each of which says all that a kernel is made from.
KernelTable: TypeAlias = dict[Any, KernelCode]


@dataclass(eq=False)
class NativeExecutable:
    """A back end fills in `kernels` as it loads the plan's steps."""

    plan: Plan
    kernels: KernelTable = field(default_factory=dict)
