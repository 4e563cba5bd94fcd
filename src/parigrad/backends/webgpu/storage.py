"""Memory in WGSL. Every array is words, or vectors of four; narrower elements are packed into them."""

import math
from dataclasses import dataclass

from parigrad.ir.gpu.hardware import VECTOR_BYTES
from parigrad.ir.kernel import Value


def access_bytes(item: Value) -> int:
    """How many bytes at a time a load, gather or store can move from aligned places."""
    memory, align = item.attr
    lanes = item.args[1].lanes if item.op == "store" else item.lanes if item.op == "load" else 1
    size = memory.storage.itemsize
    return math.gcd(align, lanes, VECTOR_BYTES // size) * size


@dataclass
class WgslArray:
    """An array of workgroup memory if it has `shared_bytes`, else one or more bindings, each a window on the array."""

    name: str
    shared_bytes: int = 0
    first_binding: int = 0
    windows: int = 1
    window_bytes: int = 0
    widest_load: int = 0
    narrowest_store: int | None = None
    is_incremented: bool = False

    def note(self, item: Value) -> None:
        self.is_incremented |= item.op == "increment"
        if item.op in ("store", "increment"):
            self.narrowest_store = min(access_bytes(item), self.narrowest_store or VECTOR_BYTES)
        else:
            self.widest_load = max(access_bytes(item), self.widest_load)

    @property
    def is_vectors(self) -> bool:
        # A store to one word of a vector may write all four, so only whole stores allow vectors.
        return (self.narrowest_store or self.widest_load) == VECTOR_BYTES

    @property
    def is_atomic(self) -> bool:
        """Threads that store parts of one word change their own bits with atomics, whose order cannot matter."""
        return self.is_incremented or (self.narrowest_store or 4) < 4

    def _in_windows(self, statement: str, unit_bytes: int) -> str:
        """`statement` with `ARRAY[at]` standing for the element `at` of whichever window holds it."""
        span = self.window_bytes // unit_bytes
        cases = [statement.replace("ARRAY[at]", f"{self.name}_{n}[at - {n * span}u]") for n in range(self.windows)]
        return (
            "".join(f"if (at < {(n + 1) * span}u) {{ {case} return; }} " for n, case in enumerate(cases[:-1]))
            + cases[-1]
        )

    def declarations(self) -> str:
        """The variables, and `get`, `put` and `merge` functions, which take the number of a word or of a vector."""
        name, unit, value = (self.name, VECTOR_BYTES, "vec4<u32>") if self.is_vectors else (self.name, 4, "u32")
        element = "atomic<u32>" if self.is_atomic else value
        if self.shared_bytes:
            lines = [f"var<workgroup> {name}_0: array<{element}, {self.shared_bytes // unit}>;"]
        else:  # One buffer cannot be bound both read-only and read-write, and the arena is always both.
            lines = [
                f"@group(0) @binding({self.first_binding + n}) var<storage, read_write> {name}_{n}: array<{element}>;"
                for n in range(self.windows)
            ]
        get, put = (
            ("atomicLoad(&ARRAY[at])", "atomicStore(&ARRAY[at], value)")
            if self.is_atomic
            else ("ARRAY[at]", "ARRAY[at] = value")
        )
        if self.widest_load:
            body = self._in_windows(f"return {get};", unit).replace(" return; }", " }")
            lines.append(f"fn {name}_get(at: u32) -> {value} {{ {body} }}")
        if self.narrowest_store:
            lines.append(f"fn {name}_put(at: u32, value: {value}) {{ {self._in_windows(f'{put};', unit)} }}")
        if self.is_atomic:
            body = self._in_windows("atomicAnd(&ARRAY[at], ~mask); atomicOr(&ARRAY[at], value & mask);", unit)
            lines.append(f"fn {name}_merge(at: u32, value: u32, mask: u32) {{ {body} }}")
        return "\n".join(lines)

    def word(self, at: str) -> str:
        return f"{self.name}_get(({at}) >> 2u)[({at}) & 3u]" if self.is_vectors else f"{self.name}_get({at})"
