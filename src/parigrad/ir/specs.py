"""What the compiler asks of a template. A spec is the kernel's structure alone, so equal layers share one kernel."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from parigrad.core.dtypes import DType
from parigrad.core.shapes import ceil_div
from parigrad.core.sizes import Conditions, Values, common_divisor, if_at_least, is_same, maximum, oblivious
from parigrad.graph.node import ArrayType
from parigrad.ir.layout import Layout

REDUCTIONS = ("sum", "prod", "max", "min")


class Term(NamedTuple):
    """One op of a fused kernel: a function from a flat index below `size` to a value. `args` number earlier terms.

    Besides elementwise ops and reductions there are: `load` (attr: the input's number), `element` (the same, but its
    first element at every index), `constant` (its bits), `iota`, `view` (a layout), `take` ((extent, inner)),
    `size` (its value), `concat` ((extents, inner)), `product` (a matmul's result), and three that are only ever
    outputs: `partial_column_sum` (the rows in a row tile), `concat_in_step` ((span, 1): so many elements of each part
    in turn), and `store_row` ((span, rows): the same, written to the row of its array that its last operand picks).
    A reduction's attr is "ordered" if it must keep to the order that all devices have, and that of an elementary
    function is "fast_math" if it is the one in `elementary.fast_math`.
    """

    op: str
    args: tuple[int, ...]
    dtype: DType
    size: int
    attr: Any = None

    @property
    def parts(self) -> tuple[int, ...]:
        """The terms that it joins in step."""
        return self.args if self.op == "concat_in_step" else self.args[:-1] if self.op == "store_row" else ()

    @property
    def walked_size(self) -> int:
        """How many indices its kernel computes it at."""
        return self.size // len(self.parts) if self.parts else self.size

    @property
    def stored_size(self) -> int:
        """Of the array that it is written to."""
        return self.size * self.attr[1] if self.parts else self.size


class Space(NamedTuple):
    """Elements as [outer, length, inner], reduced along the middle."""

    outer: int
    length: int
    inner: int

    @property
    def size(self) -> int:
        return self.outer * self.length * self.inner


class RaggedSpace(NamedTuple):
    """As `Space`, where `outer` counts the chunks of axes of `extent` elements. An axis's last chunk may be shorter."""

    outer: int
    length: int
    inner: int
    extent: int

    @property
    def chunks(self) -> int:
        """Of one axis."""
        return oblivious(ceil_div(self.extent, self.length))

    @property
    def size(self) -> int:
        return self.outer // self.chunks * self.extent * self.inner


AnySpace: TypeAlias = Space | RaggedSpace


@dataclass(frozen=True, eq=False)
class Assumed:
    """Tells apart the kernels of one spec that has run-time sizes: each is right where its conditions hold."""

    conditions: Conditions
    values: Values  # Any that meet them give the same kernel.

    def __eq__(self, other: object) -> bool:
        return type(other) is Assumed and self.conditions == other.conditions

    def __hash__(self) -> int:
        return hash(self.conditions)


class Fused(NamedTuple):
    """Elementwise ops, views and reductions in one kernel. Its arguments are the inputs, then the outputs."""

    terms: tuple[Term, ...]
    outputs: tuple[int, ...]
    size: int
    space: AnySpace | None
    assumed: Assumed | None = None

    @property
    def input_dtypes(self) -> list[DType]:
        return [term.dtype for term in self.terms if term.op in ("load", "element")]

    @property
    def largest(self) -> int:
        return maximum(*[x.stored_size for x in self.terms], *[abs(x.attr) for x in self.terms if x.op == "size"])

    @property
    def partial_column_sums(self) -> list[int]:
        return [number for number in self.outputs if self.terms[number].op == "partial_column_sum"]

    @property
    def is_ordered(self) -> bool:
        return any(term.op in REDUCTIONS and term.attr for term in self.terms)

    def phases(self) -> list[list[int]]:
        """The reductions, grouped so that each needs only those of earlier groups."""
        depths: list[int] = []
        phases: dict[int, list[int]] = {}
        for number, term in enumerate(self.terms):
            depths.append(max((depths[arg] for arg in term.args), default=0) + (term.op in REDUCTIONS))
            if term.op in REDUCTIONS:
                phases.setdefault(depths[-1], []).append(number)
        return [phases[depth] for depth in sorted(phases)]

    def runs(self, as_fixed: bool = False) -> list[int]:
        """The numbers of elements between the breaks that its views and seams make, and its size.

        `as_fixed` gives formulas for those of a fixed plan, whose views may have fewer breaks. 0 stands for none.
        """
        runs = [self.size]
        for term in self.terms:
            if term.op == "view" and len(own := term.attr.runs()) > 1:
                run = term.attr.last_run() if as_fixed else own[-1][0]
                runs.append(run if is_same(run, own[-1][0]) else if_at_least(run, term.size, 0, run))
            elif term.op == "take":
                runs.append(term.attr[1])
            elif term.op == "concat":
                runs += [extent * term.attr[1] for extent in term.attr[0]]
        return runs

    def run_length(self) -> int:
        """A number of elements that, taken from a multiple of it, no view or seam breaks up."""
        return functools.reduce(common_divisor, self.runs())


class Strided(NamedTuple):
    layout: Layout
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape


class Call(NamedTuple):
    """An op with a template or a library call of its own. Its arguments are the operands, then the results.

    A matmul may have an epilogue, whose inputs and outputs then stand in place of the results.
    """

    op: str
    operands: tuple[Strided, ...]
    results: tuple[ArrayType, ...]
    attrs: tuple[tuple[str, Any], ...]
    epilogue: Fused | None = None
    impl: str = ""  # Which of the op's implementations runs it. A vendor's has the name of its library.
    assumed: Assumed | None = None

    def attr(self, name: str, default: Any = None) -> Any:
        return dict(self.attrs).get(name, default)

    @property
    def largest(self) -> int:
        reaches = [
            layout.offset + sum(n * abs(stride) for n, stride in zip(layout.shape, layout.strides, strict=True))
            for layout, _ in self.operands
        ]
        sizes = [math.prod(result.shape) for result in self.results]
        return maximum(*reaches, *sizes, self.epilogue.largest if self.epilogue else 0)


Spec: TypeAlias = Fused | Call
