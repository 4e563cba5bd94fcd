"""Runs a kernel's IR with all threads in step. Every value is [lanes, programs * threads].

It raises on what would harm a real GPU: an access outside an argument or shared memory, a division by zero, a
barrier or a warp shuffle that only some threads reach, and a race between loads and stores of shared memory.
"""

from collections.abc import Callable, Sequence

import numpy as np

from parigrad.core.dtypes import bool_, float16, float32, float64, is_float, uint8, uint16, uint32
from parigrad.ir.gpu.hardware import WARP
from parigrad.ir.gpu.warpgroups import PANEL, WARPGROUP
from parigrad.ir.interpreter.races import Races
from parigrad.ir.kernel import Block, Kernel, Memory, Value

_UFUNCS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt,
    "floor": np.floor, "rint": np.rint, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shl": np.left_shift, "shr": np.right_shift, "lt": np.less, "le": np.less_equal, "eq": np.equal,
    "ne": np.not_equal, "select": np.where, "larger": np.fmax, "count_bits": np.bitwise_count, "declare": np.copy,
    "get": np.copy,
}  # fmt: skip
_QUAD, _IN_QUAD = np.divmod(np.arange(WARP), 4)


class UnsafeKernelError(RuntimeError):
    """The kernel does something whose outcome on a GPU is undefined."""


def truncated(values: np.ndarray) -> np.ndarray:
    """To float32 and toward zero, as tensor cores add."""
    nearest = values.astype(float32)
    is_over = np.isfinite(nearest) & (np.abs(nearest) > np.abs(values))
    return np.where(is_over, np.nextafter(nearest, float32.type(0)), nearest)


class KernelInterpreter:
    def __init__(self, kernel: Kernel, arguments: Sequence[np.ndarray]) -> None:
        """`arguments` are arrays of bytes. The kernel's `programs` and `sizes` have been given their values."""
        self._kernel, self._arguments = kernel, arguments
        self._values: dict[Value, np.ndarray] = {}
        self._numbers = np.arange(kernel.programs * kernel.threads)
        self._program, self._thread = np.divmod(self._numbers, kernel.threads)
        self._shared_memory = np.full(kernel.programs * kernel.shared_memory_bytes, 0xFF, uint8)
        self._races = Races(kernel.programs, kernel.threads, kernel.shared_memory_bytes)
        self._running: list[list[tuple[Value, np.ndarray]]] = []  # Products that are not yet awaited.
        self._active = np.ones(self._numbers.size, bool)

    def run(self) -> None:
        if self._kernel.programs:
            with np.errstate(all="ignore"):
                self._block(self._kernel.body, self._active)

    def _block(self, block: Block, active: np.ndarray) -> None:
        outer, self._active = self._active, active
        for item in block.items:
            operands = [self._values[arg] for arg in item.args]
            ufunc = _UFUNCS.get(item.op)
            result = ufunc(*operands) if ufunc else getattr(self, f"_do_{item.op}")(item, *operands)
            if result is not None:
                result, shape = np.asarray(result).astype(item.dtype, copy=False), (item.lanes, active.size)
                self._values[item] = result if result.shape == shape else np.broadcast_to(result, shape)
        self._active = outer

    def _together(self, item: Value, count: int) -> None:
        groups = self._active.reshape(-1, count)
        if (groups.any(1) != groups.all(1)).any():
            raise UnsafeKernelError(f"only some threads reach a {item.op}")

    def _reach(
        self, memory: Memory, places: np.ndarray, active: np.ndarray, align: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The memory's elements, and the places among them. Those of idle threads are 0."""
        size = memory.storage.itemsize
        content = self._shared_memory if memory.is_shared else self._arguments[memory.position]
        count = (memory.nbytes if memory.is_shared else content.size) // size
        places = np.where(active, places, 0)
        if active.any() and not 0 <= places.min() <= places.max() < count:
            raise UnsafeKernelError(f"elements {places.min()} to {places.max()} of {count} are used in {memory}")
        if (places[0] % np.gcd(align, len(places))).any():
            raise UnsafeKernelError(f"an access to {memory} is not aligned")
        if memory.is_shared:
            places = places + (self._program * self._kernel.shared_memory_bytes + memory.position) // size
        return content.view(memory.storage), places

    def _read(self, memory: Memory, places: np.ndarray, active: np.ndarray, align: int = 1) -> np.ndarray:
        content, places = self._reach(memory, places, active, align)
        if memory.is_shared and self._races.on_read(places * content.itemsize, active):
            raise UnsafeKernelError(f"a race: a load from {memory} follows another thread's store, with no barrier")
        return content[places] if content.size else np.zeros(places.shape, content.dtype)

    def _write(self, memory: Memory, place: np.ndarray, values: np.ndarray, align: int) -> None:
        content, places = self._reach(memory, place + np.arange(len(values))[:, None], self._active, align)
        if memory.is_shared and self._races.on_write(places * content.itemsize, self._active):
            raise UnsafeKernelError(f"a race: a store to {memory} meets another thread's use of it, with no barrier")
        content[places[:, self._active]] = values[:, self._active]

    def _do_const(self, item: Value) -> np.ndarray:
        return np.array(item.attr, item.dtype)

    def _do_size(self, item: Value) -> np.ndarray:
        return np.array(self._kernel.sizes[item.attr])

    def _do_program_id(self, item: Value) -> np.ndarray:
        return self._program

    def _do_thread(self, item: Value) -> np.ndarray:
        return self._thread

    def _do_rem(self, item: Value, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not is_float(item.dtype) and (self._active & (b == 0)).any():
            raise UnsafeKernelError("an integer is divided by zero")
        return np.fmod(a, b)

    def _do_div(self, item: Value, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a / b if is_float(item.dtype) else (a - self._do_rem(item, a, b)) // b

    def _do_fma(self, item: Value, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return a.astype(float64 if item.dtype is float32 else np.longdouble) * b + c

    def _do_convert(self, item: Value, x: np.ndarray) -> np.ndarray:
        return x

    def _do_bitcast(self, item: Value, x: np.ndarray) -> np.ndarray:
        return x.view(item.dtype) if len(x) == item.lanes else np.ascontiguousarray(x.T).view(item.dtype).T

    def _do_pack(self, item: Value, *scalars: np.ndarray) -> np.ndarray:
        return np.concatenate(scalars)

    def _do_shuffle(self, item: Value, *vectors: np.ndarray) -> np.ndarray:
        return np.concatenate(vectors)[list(item.attr)]

    def _do_narrow(self, item: Value, x: np.ndarray) -> np.ndarray:
        return x.astype(item.attr).view(uint16)

    def _do_widen(self, item: Value, bits: np.ndarray) -> np.ndarray:
        return bits.view(float16)

    def _do_fast_math_exp2(self, item: Value, x: np.ndarray) -> np.ndarray:
        """It may be 2 ULP off, and gives no subnormals."""
        power = truncated(np.exp2(x.astype(float64)) * (1 - 2.0**-24 * (x != 0)))
        return np.where(power < 2.0**-126, 0, power)

    def _do_fast_math_reciprocal(self, item: Value, x: np.ndarray) -> np.ndarray:
        inverse = truncated(1 / x.astype(float64))
        return np.where(np.abs(inverse) < 2.0**-126, 0, inverse)

    def _do_fast_math_sqrt(self, item: Value, x: np.ndarray) -> np.ndarray:
        return truncated(np.sqrt(x.astype(float64)))

    def _do_set(self, item: Value, variable: np.ndarray, value: np.ndarray) -> None:
        self._values[item.args[0]] = np.where(self._active, value, variable)

    def _do_if(self, item: Value, condition: np.ndarray) -> None:
        if (active := self._active & condition[0]).any():
            self._block(item.body, active)

    def _do_loop(self, item: Value, counter: np.ndarray, stop: np.ndarray) -> None:
        while (active := self._active & (counter < stop)[0]).any():
            self._values[item] = counter
            self._block(item.body, active)
            counter = counter + item.attr[0]

    def _do_load(self, item: Value, place: np.ndarray) -> np.ndarray:
        return self._read(item.attr[0], place + np.arange(item.lanes)[:, None], self._active, item.attr[1])

    def _do_gather(self, item: Value, places: np.ndarray) -> np.ndarray:
        return self._read(item.attr[0], places, self._active)

    def _do_store(self, item: Value, place: np.ndarray, value: np.ndarray) -> None:
        self._write(item.attr[0], place, value, item.attr[1])

    def _do_increment(self, item: Value, place: np.ndarray) -> None:
        content, places = self._reach(item.attr[0], place, self._active)
        np.add.at(content, places[0, self._active], 1)

    def _do_copy_async(self, item: Value, place: np.ndarray, source: np.ndarray, valid: np.ndarray) -> None:
        into, memory, lanes = item.attr
        values = self._read(memory, source + np.arange(lanes)[:, None], self._active & valid[0], lanes)
        self._write(into, place, np.where(valid, values, 0), lanes)

    def _do_await_copies(self, item: Value) -> None:
        """They are done at once."""

    _do_end_copies = _do_show_to_tensor_cores = _do_await_copies

    def _do_prefetch(self, item: Value, place: np.ndarray, wanted: np.ndarray) -> None:
        memory, count = item.attr
        self._reach(memory, place + np.array([[0], [count - 1]]), self._active & wanted[0])
        if ((place * memory.dtype.itemsize | count * memory.dtype.itemsize) % 16).any():
            raise UnsafeKernelError(f"a prefetch from {memory} is not aligned")

    def _do_barrier(self, item: Value) -> None:
        self._together(item, self._kernel.threads)
        self._races.pass_barrier(self._active)

    def _do_warp_shuffle(self, item: Value, value: np.ndarray) -> np.ndarray:
        self._together(item, WARP)
        return value[:, self._numbers ^ item.attr]

    def _do_ballot(self, item: Value, votes: np.ndarray) -> np.ndarray:
        self._together(item, WARP)
        assert votes.dtype is bool_
        return (votes.reshape(-1, WARP) << np.arange(WARP)).sum(1).repeat(WARP)

    def _do_pair(self, item: Value, halves: np.ndarray) -> np.ndarray:
        return halves[::2].astype(uint32) | halves[1::2].astype(uint32) << 16

    def _do_load_tiles(self, item: Value, place: np.ndarray) -> np.ndarray:
        self._together(item, WARP)
        rows = self._read(item.attr[0], place + np.arange(8)[:, None], self._active, 8)
        tiles = rows.T.reshape(-1, 4, 8, 8)
        words = np.ascontiguousarray(tiles.swapaxes(2, 3) if item.attr[1] else tiles).view(uint32)
        return words.reshape(-1, 4, WARP).swapaxes(0, 1).reshape(4, -1)

    def _do_mma(self, item: Value, a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        def tiles(words: np.ndarray) -> np.ndarray:
            """[words, warps, 8, 8]"""
            return np.ascontiguousarray(words).view(item.attr).reshape(len(words), -1, 8, 8).astype(float64)

        self._together(item, WARP)
        a, b = tiles(a), tiles(b).swapaxes(2, 3)
        halves = a[:2] @ b[0] + a[2:] @ b[1]
        lanes = [halves[lane // 2][:, _QUAD, 2 * _IN_QUAD + lane % 2].ravel() for lane in range(4)]
        return truncated(np.stack(lanes) + total)

    def _panels(self, memory: Memory, start: np.ndarray, rows: int, shape: tuple[int, int]) -> np.ndarray:
        """[groups, *shape] from a tile in panels. As on a GPU, the swizzle acts on the bits of an address."""
        row, column = np.indices(shape).reshape(2, -1, 1)
        places = start[0, ::WARPGROUP] + column // PANEL * rows * PANEL + row * PANEL + column % PANEL
        active = self._active[::WARPGROUP]
        if memory.position % 1024 or not 0 <= places[:, active].min() <= 2 * places[:, active].max() < memory.nbytes:
            raise UnsafeKernelError(f"a product reads outside {memory}, or from a tile that is not aligned")
        places = np.where(active, places ^ (places >> 6 & 7) << 3, 0)
        places += (self._program[::WARPGROUP] * self._kernel.shared_memory_bytes + memory.position) // 2
        return self._shared_memory.view(memory.dtype)[places.T].reshape(-1, *shape).astype(float64)

    def _do_wgmma(self, item: Value, start: np.ndarray, *operands: np.ndarray) -> None:
        """The totals hold NaN until they are awaited."""
        self._together(item, WARPGROUP)
        product, variables = item.attr, [arg for arg in item.args if arg.op == "declare"]
        shape = 8 * len(variables), product.depth
        right = self._panels(product.right, start, product.right_rows, shape if product.transposed else shape[::-1])
        right = right.swapaxes(1, 2) if product.transposed else right
        if product.left is None:
            words = np.stack(operands[: -len(variables)]).view(product.dtype).reshape(-1, 2, 2, len(right), 4, 8, 8)
            left = words.transpose(3, 4, 2, 5, 0, 1, 6).reshape(len(right), 64, -1).astype(float64)
        else:
            left = self._panels(product.left, operands[0], product.left_rows, (64, product.depth))
        totals = np.stack(operands[-len(variables) :]) if product.adds else np.zeros(())
        for k in range(0, product.depth, 16):
            part = (left[..., k : k + 16] @ right[:, k : k + 16]).reshape(len(right), 4, 2, 8, -1, 4, 2)
            totals = truncated(totals + part.transpose(4, 2, 6, 0, 1, 3, 5).reshape(len(variables), 4, -1))
        self._running.append(list(zip(variables, totals, strict=True)))
        for variable in variables:
            self._values[variable] = np.where(self._active, np.nan, self._values[variable])

    def _do_await_products(self, item: Value, *variables: np.ndarray) -> None:
        while len(self._running) > item.attr:
            for variable, total in self._running.pop(0):
                self._values[variable] = np.where(self._active, total, self._values[variable])
