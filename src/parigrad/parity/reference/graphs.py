"""Runs a graph in NumPy, as the user recorded it or as any pass has left it. Every float is held in float64."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parigrad.bounds import pieces
from parigrad.bounds.bounded import Bounded, ErrorModel, rounded, unit
from parigrad.bounds.elementwise import apply
from parigrad.bounds.sums import UFUNCS, reduced
from parigrad.core.dtypes import DType, bool_, complex128, float64, is_complex, is_float, part_dtype, widened
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType, ancestors, on_behalf_of
from parigrad.graph.op import OPS, Node
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Call, Strided
from parigrad.library.loop.lowering import REPEAT, Repeated, parts_in_step
from parigrad.library.loop.op import LOOP, Body
from parigrad.library.lowered import HOST, PARTIAL_COLUMN_SUM, REDUCE, VIEW
from parigrad.library.lowering import has_kernels
from parigrad.ops.casts import CAST
from parigrad.ops.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD, CROSS_ENTROPY_BOTH_WAYS
from parigrad.ops.indexing import CHECK_INDEX, TAKE
from parigrad.ops.reductions import identity
from parigrad.ops.sources import CONSTANT, IOTA, RESULT, constant_value, placeholder
from parigrad.parity.reference.fused import in_space, joined_in_step, strided, with_identity
from parigrad.parity.reference.noise import Noise, finite_peak
from parigrad.parity.reference.registered import find_reference, host_results

Arrays = list[np.ndarray]

_BY_ROWS = CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD, CROSS_ENTROPY_BOTH_WAYS  # Often the largest arrays by far.
_PIECES_IN_A_CHUNK = 8
_DECOMPOSITION_UNITS = 64  # How far the constants and polynomials of a decomposition may take it from its reference,
_REFERENCE_ERROR = 1e-14  # which may itself cancel, as 1 + tanh does.
_LARGEST_TERM = 64  # That a small result is taken to come from. A larger one may be a mask's filler.


def held_dtype(dtype: DType) -> DType:
    return complex128 if is_complex(dtype) else float64 if is_float(dtype) else dtype


def _types(node: Node) -> Sequence[ArrayType]:
    return node.results or [node.type]


def _listed(made: Any) -> list[Any]:
    return list(made) if isinstance(made, tuple | list) else [made]


def run_repeated(repeated: Repeated, inputs: Arrays, run_body: Callable[[Arrays], Arrays]) -> Arrays:
    carries, (places, outputs) = inputs[: repeated.carries], repeated.graph
    counters = [places.index(ancestors([node.inputs[-1]])[0]) for node in outputs[repeated.carries :]]
    stacks: list[dict[int, np.ndarray]] = [{} for _ in counters]
    for _ in range(repeated.times):
        if repeated.guarded and not carries[-1].item():
            break
        made = run_body([*carries, *inputs[repeated.carries :]])
        for rows, counter, row in zip(stacks, counters, made[repeated.carries :], strict=True):
            rows[carries[counter].item()] = row
        carries = made[: repeated.carries]
    return [*carries, *(np.stack([rows[number] for number in sorted(rows)]) for rows in stacks)]


class Interpreter:
    """`prepare` gives the graph to run for a loop's body. With `noise`, results err as a right plan's might."""

    def __init__(
        self, model: ErrorModel, prepare: Callable[[Node], ClosedGraph] | None = None, noise: Noise | None = None
    ) -> None:
        self.has_bad_index = self.has_bad_index_in_loop = False
        self._model, self._prepare, self._noise, self._loops = model, prepare, noise, 0
        self._bad_indices = 0
        self._inner: dict[
            tuple[Node, int], ClosedGraph
        ] = {}  # Bodies, and decompositions by the size of their operands.
        self._orders: dict[int, tuple[ClosedGraph, list[Node], dict[Node, Node]]] = {}

    def run(self, graph: ClosedGraph, inputs: Sequence[np.ndarray]) -> Arrays:
        """It holds each value only until its last reader has run."""
        if id(graph) not in self._orders:
            nodes = graph.nodes()
            last_reader = {operand: node for node in nodes for operand in node.inputs}
            self._orders[id(graph)] = graph, nodes, last_reader | {node: node for node in graph.outputs}
        _, nodes, last_reader = self._orders[id(graph)]
        given = dict(zip(graph.inputs, inputs, strict=True))
        values: dict[Node, Arrays] = {}
        for node in nodes:
            if node.op is RESULT:
                values[node] = [values[node.inputs[0]][node.attrs["index"]]]
            else:
                made = [given[node]] if node in given else self._apply(node, [values[x][0] for x in node.inputs])
                pairs = zip(made, _types(node), strict=True)
                values[node] = [np.asarray(x, held_dtype(dtype)).reshape(shape) for x, (shape, dtype) in pairs]
            for operand in set(node.inputs):
                if last_reader[operand] is node:
                    del values[operand]
        return [values[node][0] for node in graph.outputs]

    def _apply(self, node: Node, operands: Arrays) -> Arrays:
        op, noise = node.op, self._noise
        if not node.size:
            return [np.zeros(node.shape)]
        if op is LOOP or op is REPEAT:
            self._loops += 1
            results = (self._loop if op is LOOP else self._repeat)(node, operands)
            self._loops -= 1
            return results
        if op is CHECK_INDEX:
            size = node.attrs["size"]
            if ((operands[0] >= size) | (operands[0] < -size * node.attrs["wrap"])).any():
                self._bad_indices += 1
                self.has_bad_index_in_loop |= self._loops > 0
                self.has_bad_index |= self._loops == 0
            return self._decomposed(node, operands)
        if noise is None:
            return self._rounded(node, self._evaluate(node, operands))
        return self._rounded(node, noise.after(node, operands, self._evaluate(node, noise.before(node, operands))))

    def _rounded(self, node: Node, results: Arrays) -> Arrays:
        if self._model.mode == "precise" or node.op.kind in ("source", "view", "index", "elementwise"):
            return results
        pairs = zip(results, _types(node), strict=True)
        return [rounded(Bounded(np.asarray(x)), dtype, self._model).value for x, (_, dtype) in pairs]

    def _evaluate(self, node: Node, operands: Arrays) -> Arrays:
        op, attrs, model = node.op, node.attrs, self._model
        if op is CONSTANT or op is IOTA:
            return [constant_value(node) if op is CONSTANT else np.arange(node.size).astype(node.dtype)]
        if op is VIEW:
            return [strided(operands[0].ravel(), attrs["layout"])]
        if op is TAKE:
            return [operands[0].take(operands[1], attrs["axis"], mode="clip")]
        if op is REDUCE:
            how, space = attrs["how"], attrs["space"]
            x = with_identity(Bounded(in_space(operands[0], space)), space, how, node.dtype)
            return [reduced(how, x, 1, node.dtype, model).value]
        if op is PARTIAL_COLUMN_SUM:
            rows = operands[0].reshape(attrs["space"][:2])
            return [np.add.reduceat(rows, range(0, len(rows), attrs["row_tile"]), dtype=rows.dtype)]
        if op.name in ("cummax", "cummin"):  # It starts from the end of its own dtype, which may have no infinity.
            how = op.name.removeprefix("cum")
            return [
                UFUNCS[how](self._composite(node, operands)[0], held_dtype(node.dtype).type(identity(how, node.dtype)))
            ]
        if parts := parts_in_step(node):
            return [joined_in_step(operands[: len(parts)], attrs["span"])]
        if op is HOST:
            call = self._call(node, attrs["op"], attrs["attrs"])
            return [x.value for x in host_results(call, model, *map(Bounded, operands))]
        if op.kind == "elementwise" and op.decomposition is None:
            return [self._elementwise(node, operands)]
        if (reference := find_reference(op.name)) is not None and (
            op.name not in OPS or (reference.replaces_op_reference and all(x.size for x in operands))
        ):
            call = self._call(node, op.name, tuple(attrs.items()))
            return [x.value for x in reference.evaluate(call, model, *map(Bounded, operands))]
        if op in _BY_ROWS and len(operands[0]):
            step = max(1, _PIECES_IN_A_CHUNK * pieces.ELEMENTS // operands[0][0].size)
            chunks = [
                self._composite(node, [x[rows] for x in operands]) for rows in pieces.pieces_of(len(operands[0]), step)
            ]
            return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
        return self._composite(node, operands)

    @staticmethod
    def _call(node: Node, name: str, attrs: tuple[tuple[str, Any], ...]) -> Call:
        operands = tuple(Strided(Layout.contiguous(x.shape), x.dtype) for x in node.inputs)
        return Call(name, operands, tuple(_types(node)), attrs)

    def _elementwise(self, node: Node, operands: Arrays) -> np.ndarray:
        given = node.inputs[-1].dtype

        def real(*parts: np.ndarray) -> np.ndarray:
            types = part_dtype(node.dtype), self._model, part_dtype(given), node.attrs.get("word")
            return apply(node.op.name, [*map(Bounded, parts)], *types).value

        if not (is_complex(given) or is_complex(node.dtype)):
            return real(*operands)
        if node.op is not CAST or node.dtype is bool_:
            assert node.op.reference is not None
            return node.op.reference(*operands, **node.attrs)
        if not is_complex(node.dtype):
            return real(operands[0].real)
        result = np.array(real(operands[0].real), complex128)
        result.imag = real(operands[0].imag)
        return result

    def _composite(self, node: Node, operands: Arrays) -> Arrays:
        """By the op's reference. A plan shares the rounded constants of a decomposition, so where that is as right as
        they allow, its values stand. It also gives what the reference leaves out, and settles NaN and infinity.
        """
        op = node.op
        if op.reference is None or (op.decomposition is not None and not all(x.size for x in operands)):
            return self._decomposed(node, operands)
        wanted = _listed(op.reference(*operands, **node.attrs))
        if op.decomposition is None or (has_kernels(op) and len(wanted) == len(_types(node))):
            return wanted
        results = self._decomposed(node, operands)
        for number, (x, y, (_, dtype)) in enumerate(zip(results, wanted, _types(node), strict=False)):
            if x.dtype.kind in "fc":
                rounding = unit(widened(part_dtype(dtype)) if self._model.mode == "precise" else part_dtype(dtype))
                size = np.abs(y) + min(finite_peak(y), _LARGEST_TERM)
                allowed = size * (_DECOMPOSITION_UNITS * rounding) + _REFERENCE_ERROR
                y = np.where(np.isfinite(error := np.abs(x - y)) & (error > allowed), y, x)
            results[number] = y
        return results

    def _decomposed(self, node: Node, operands: Arrays) -> Arrays:
        if (key := (node, operands[0].size)) not in self._inner:
            assert node.op.decomposition is not None
            with on_behalf_of(node):
                pairs = zip(operands, node.inputs, strict=True)
                inputs = [placeholder(ArrayType(x.shape, like.dtype), like.device) for x, like in pairs]
                self._inner[key] = ClosedGraph(inputs, _listed(node.op.decomposition(*inputs, **node.attrs)))
        return self.run(self._inner[key], operands)

    def _body(self, node: Node) -> ClosedGraph:
        if (node, 0) not in self._inner:
            self._inner[node, 0] = body_of(node) if self._prepare is None else self._prepare(node)
        return self._inner[node, 0]

    def _loop(self, node: Node, operands: Arrays) -> Arrays:
        body: Body = node.attrs["body"]
        graph, (carries, slices, constants) = self._body(node), body.split(operands)
        stacks = [np.zeros(shape, held_dtype(dtype)) for shape, dtype in node.results[body.carries :]]
        bad_indices = self._bad_indices
        for step in range(node.attrs["length"])[:: -1 if node.attrs["reverse"] else 1]:
            if node.attrs.get("guarded") and (not carries[-1].item() or self._bad_indices > bad_indices):
                break
            made = self.run(graph, [*carries, *(x[step] for x in slices), *constants])
            carries = made[: body.carries]
            for stack, row in zip(stacks, made[body.carries :], strict=True):
                stack[step] = row
        return [*carries, *stacks]

    def _repeat(self, node: Node, operands: Arrays) -> Arrays:
        return run_repeated(node.attrs["repeated"], operands, lambda inputs: self.run(self._body(node), inputs))


def body_of(loop: Node) -> ClosedGraph:
    if loop.op is REPEAT:
        return loop.attrs["repeated"].graph
    return ClosedGraph(loop.attrs["body"].inputs, loop.attrs["body"].outputs)


def with_bodies(graph: ClosedGraph) -> list[Node]:
    """Its nodes, and those inside its loops."""
    nodes = graph.nodes()
    return [*nodes, *itertools.chain(*(with_bodies(body_of(x)) for x in nodes if x.op is LOOP or x.op is REPEAT))]
