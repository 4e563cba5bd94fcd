"""Faults for the compiler's passes, each with a program that shows it. The line to blame ends with `# Here.`"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import parigrad as pg
import parigrad.nn.functional as F
from parigrad.compiler import lower, pipeline
from parigrad.compiler.passes import column_sums, complex, fuse, loops, losses, memory, simplify
from parigrad.compiler.passes.bounds_checks import add_bounds_checks
from parigrad.compiler.patterns import norm
from parigrad.graph.closed import copy_node, rebuild
from parigrad.graph.op import OPS
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Fused, Space
from parigrad.library.lowered import REDUCE, sliced
from parigrad.library.reduce import lowering as reduce
from parigrad.ops.casts import CAST
from parigrad.ops.elementwise import NEGATIVE
from parigrad.ops.softmax import SOFTMAX
from parigrad.runtime import plan_cache


class Planted(NamedTuple):
    pass_name: str
    plant: Callable  # Takes a `MonkeyPatch`.
    program: Callable
    shapes: tuple = ((6, 40),)
    on_gpu: bool = False
    is_malformed: bool = False

    def arguments(self):
        generator = np.random.default_rng(0)
        return [pg.asarray(generator.uniform(0.5, 2, shape), pg.float32) for shape in self.shapes]

    @contextlib.contextmanager
    def planted(self):
        """As a user would meet it: with no verifier, and no plan from before."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pipeline, "run_pass", None)
            patch.setattr(plan_cache, "_caches", {})
            self.plant(patch)
            yield


def _wrapping(module, name, change):
    """`change` gets the function's result, and then its arguments."""
    real = getattr(module, name)
    return lambda patch: patch.setattr(module, name, lambda *args, **named: change(real(*args, **named), *args))


def _swapping(function):
    """The pass also turns each maximum into a minimum."""

    def visit(node, inputs):
        return OPS["minimum"](*inputs) if node.op.name == "maximum" else copy_node(node, inputs)

    return _wrapping(pipeline, function, lambda graph, *_: rebuild(graph, visit))


def _rewriting(op, apply):
    return lambda patch: patch.setitem(simplify.REWRITES, op, simplify.Rewrite(apply, True))


def clipped(x):
    y = pg.tanh(x) * 3
    z = pg.maximum(y, 2.5)  # Here.
    return (z * z).sum(1)


def negated(x):
    y = pg.exp(x)
    z = -y  # Here.
    return pg.sin(z) + 1


def negated_in_a_loop(x):
    return pg.scan(lambda total, row: (-(total + row),) * 2, x[0], x)  # Here.


def through_bfloat16(x):
    y = x.astype(pg.bfloat16).astype(pg.float32)  # Here.
    return y @ x.T


def long_sum(x):
    y = x * 2
    total = y.sum()  # Here.
    return pg.sqrt(total)


def softmax(x):
    y = F.softmax(x * 2)  # Here.
    return y @ x.T


def normalised(x):
    y = x * pg.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3)  # Here.
    return y @ x.T


def conjugated(x):
    z = pg.fft.fft(x)
    return pg.imag(z) * 2  # Here.


def shares(x):
    totals = x.sum(0)  # Here.
    return x / totals


def looked_up(x):
    return x[(x[:, 0] * 9).astype(pg.int32)]  # Here.


def counted(x):
    x[...] = x + x[(x[:, 0] * 9).astype(pg.int32)]  # Here.


def loss_and_gradient(x):
    return pg.value_and_grad(lambda x: F.cross_entropy(x, pg.arange(6)))(x)  # Here.


def attention_gradient(x):
    return pg.grad(lambda x: (F.attention(*pg.split(x, 3, 2)) ** 2).sum())(x)  # Here.


def transposed_totals(x):
    totals = x.reshape(6, 4, 10).sum(2)
    return totals.T * 2  # Here.


def two_layers(x, y):
    first = x * 2 + 1
    second = y * 3 - 1  # Here.
    return first, second


def chained(x):
    y = pg.flip(pg.cumsum(x, 1))  # Here.
    return pg.cumsum(y + 1, 0)


def reused(x):
    first = pg.cumsum(x, 1)
    second = pg.cumsum(x, 0)  # Here.
    return first * second


def momentum(weights, velocity):
    velocity[...] = velocity * 0.9 + 1
    weights[...] = weights - velocity  # Here.


def _losing_the_last(total, x, how, space, *_):
    """Of a long sum."""
    if space.length < 100_000:
        return total
    return total - sliced(reduce.reshaped(x, (1, space.length)), 1, space.length - 1, 1)


def _flattening(graph, *_):
    """A column sum stays flat and too long, for the next pass to replace with one that is neither."""

    def visit(node, inputs):
        made = copy_node(node, inputs)
        if node.op is REDUCE:
            made.shape = (512,)
        return made

    return rebuild(graph, visit)


def _altering_a_constant(launches, *_):
    def altered(term):
        return term._replace(attr=np.float32(4).tobytes()) if term.attr == np.float32(3).tobytes() else term

    return [
        x._replace(spec=x.spec._replace(terms=tuple(map(altered, x.spec.terms)))) if isinstance(x.spec, Fused) else x
        for x in launches
    ]


def _crossing_state(made, draft, *_):
    def crossed(region):
        slot = region.address.slot
        return region._replace(address=region.address._replace(slot={0: 1, 1: 0}.get(slot, slot)))

    def step(x):
        count = x.input_count
        return x._replace(arguments=tuple((*each[:count], *map(crossed, each[count:])) for each in x.arguments))

    return dataclasses.replace(made, steps=tuple(map(step, made.steps)))


def _with_decomposition(op, decomposition):
    return lambda patch: patch.setitem(vars(op), "decomposition", decomposition)


def _doubling_cotangents(patch):
    real = losses.CROSS_ENTROPY_BOTH_WAYS
    patch.setattr(losses, "_MIN_LOGITS", 1)
    patch.setattr(losses, "CROSS_ENTROPY_BOTH_WAYS", lambda x, labels, soft, hard: real(x, labels, soft, hard * 2))


def _joining_out_of_order(patch):
    def visit(node, inputs):
        return copy_node(node, inputs[::-1] if node.op.name == "concat" else inputs)

    patch.setattr(pipeline, "join_attention_gradients", lambda graph, _: rebuild(graph, visit))


def _reversing(patch):
    def pruned(node, *rest):
        (node := copy_node(node, node.inputs)).attrs = node.attrs | {"reverse": True}
        return real(node, *rest)

    real = loops._pruned
    patch.setattr(loops, "_pruned", pruned)


def _taking_the_real_part(patch):
    real = complex._part
    patch.setattr(complex, "_part", lambda z, number: real(z, 0))


def _summing_rows(made, x, how, space):
    return reduce.reshaped(REDUCE(x, how=how, space=Space(space.inner, space.length, 1)), made.shape)


FAULTS = {
    "a loop runs backwards": Planted("loops", _reversing, negated_in_a_loop),
    "a negation is dropped": Planted("simplify", _rewriting(NEGATIVE, lambda node, x: x), negated),
    "a negation in a loop is dropped": Planted("simplify", _rewriting(NEGATIVE, lambda node, x: x), negated_in_a_loop),
    "a rounding is dropped": Planted(
        "simplify", _rewriting(CAST, lambda node, x: x.inputs[0] if x.op is CAST else None), through_bfloat16
    ),
    "a cotangent is doubled": Planted("losses", _doubling_cotangents, loss_and_gradient, on_gpu=True),
    "padding changes an op": Planted("alignment", _swapping("align_products"), clipped),
    "recomputing changes an op": Planted("rematerialize", _swapping("rematerialize"), clipped),
    "hoisting changes an op": Planted("overlap", _swapping("hoist_collectives"), clipped),
    "a bad index is not reported": Planted(
        "bounds_checks",
        lambda patch: patch.setattr(pipeline, "add_bounds_checks", lambda graph, *_: (graph, [])),
        looked_up,
    ),
    "a step with a bad index is taken": Planted(
        "bounds_checks",
        lambda patch: patch.setattr(pipeline, "add_bounds_checks", lambda graph, _: add_bounds_checks(graph, {})),
        counted,
    ),
    "the wrong part is taken": Planted("complex", _taking_the_real_part, conjugated),
    "one term of 100,003 is lost": Planted(
        "legalize", _wrapping(reduce, "_in_chunks", _losing_the_last), long_sum, ((100_003,),)
    ),
    "a pattern loses its eps": Planted(
        "patterns", _wrapping(norm, "_under_root", lambda found, *_: (found[0], None)), normalised
    ),
    "a decomposition is a little off": Planted(
        "legalize",
        _with_decomposition(SOFTMAX, lambda x, decomposition=SOFTMAX.decomposition: decomposition(x * 1.001)),
        softmax,
    ),
    "a view leaves its base": Planted(
        "legalize",
        _wrapping(Layout, "sliced", lambda made, *_: made._replace(offset=made.offset + 1)),
        chained,
        is_malformed=True,
    ),
    "a sum is flattened": Planted(
        "legalize", _wrapping(pipeline, "legalize", _flattening), shares, ((72, 100),), is_malformed=True
    ),
    "paired loops lose a maximum": Planted("loop_pairs", _swapping("pair_loops"), clipped, on_gpu=True),
    "gradients are joined out of order": Planted(
        "packed_qkv", _joining_out_of_order, attention_gradient, ((1, 8, 3, 16),), on_gpu=True
    ),
    "a column sum changes its type": Planted(
        "column_sums",
        _wrapping(column_sums, "in_stages", lambda made, *_: reduce.reshaped(made, (made.size,))),
        shares,
        ((400, 100),),
        is_malformed=True,
    ),
    "columns are summed as rows": Planted(
        "column_sums",
        _wrapping(column_sums, "in_stages", _summing_rows),
        shares,
        ((400, 100),),
    ),
    "a total is read out of step": Planted(
        "fuse",
        lambda patch: patch.setattr(fuse._Backwards, "_extended", lambda self, access, step: access),
        transposed_totals,
        is_malformed=True,
    ),
    "a constant changes": Planted(
        "describe", _wrapping(pipeline, "describe", _altering_a_constant), two_layers, ((9,),) * 2
    ),
    "awaiting alters a kernel": Planted(
        "await", _wrapping(pipeline, "await_collectives", _altering_a_constant), two_layers, ((9,),) * 2
    ),
    "unlike kernels are batched": Planted(
        "horizontal_fusion",
        _wrapping(pipeline, "fuse_horizontally", lambda made, launches, _: [launches] * bool(launches)),
        two_layers,
        ((9,), (8,)),
        is_malformed=True,
    ),
    "batching alters a kernel": Planted(
        "horizontal_fusion",
        _wrapping(pipeline, "fuse_horizontally", lambda made, *_: [*map(_altering_a_constant, made)]),
        two_layers,
        ((9,),) * 2,
    ),
    "two arrays share a place": Planted(
        "memory", _wrapping(memory._Arena, "take", lambda start, *_: 0), reused, is_malformed=True
    ),
    "state goes to the wrong array": Planted("link", _wrapping(lower, "link", _crossing_state), momentum, ((9,),) * 2),
}
