"""The strided arguments of a template."""

from parigrad.core.sizes import constant_factor
from parigrad.ir.kernel import Builder, IntLike, Memory, Value
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Call


class Tensor:
    """A strided argument of a kernel."""

    def __init__(self, builder: Builder, layout: Layout, memory: Memory) -> None:
        self.builder, self.layout, self.memory = builder, layout, memory
        self.shape, self.strides = layout.shape, layout.strides

    def place(self, *coordinates: IntLike) -> Value:
        """The position of an element. Missing trailing coordinates are 0."""
        parts = [self.builder.lift(at) * stride for at, stride in zip(coordinates, self.strides, strict=False)]
        return sum(sorted(parts, key=lambda part: part.block.depth), self.builder.lift(self.layout.offset))

    def vector_lanes(self, most: int) -> int:
        """The longest vector, dividing `most`, in which its last axis can be read from aligned places."""
        if self.strides[-1] != 1:
            return 1
        strides = (stride for extent, stride in zip(self.shape[:-1], self.strides, strict=False) if extent > 1)
        return constant_factor(most, self.shape[-1], self.layout.offset, *strides)


def declare_tensors(builder: Builder, call: Call) -> tuple[list[Tensor], list[Tensor]]:
    """The operands and the results of a call, as the kernel's arguments."""
    operands = [Tensor(builder, layout, builder.argument(dtype)) for layout, dtype in call.operands]
    return operands, [
        Tensor(builder, Layout.contiguous(shape), builder.argument(dtype)) for shape, dtype in call.results
    ]
