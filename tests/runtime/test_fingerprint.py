"""Two graphs have one fingerprint only if one plan serves both."""

import numpy as np
import pytest

import parigrad as pg
from parigrad.core.devices import CPU
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node, Op
from parigrad.graph.schema import Operands
from parigrad.ops.elementwise import NEGATIVE
from parigrad.ops.sources import placeholder
from parigrad.runtime.fingerprint import fingerprint


def digest(f):
    inputs = [placeholder(ArrayType((4, 4), pg.float32), CPU) for _ in range(2)]
    found = fingerprint(ClosedGraph(inputs, [f(*map(pg.Array, inputs))._node]))
    return found and found.digest


def with_attribute(value):
    return lambda x, y: pg.Array(Node(NEGATIVE, (x._node,), {"a": value}, x.shape, x.dtype, CPU))


DIFFERENT = [
    lambda x, y: x - y,
    lambda x, y: y - x,
    lambda x, y: x - x,
    lambda x, y: x * 0.0,
    lambda x, y: x * -0.0,
    lambda x, y: x[1:],
    lambda x, y: x[:3],
    lambda x, y: x.astype(pg.float16),
    lambda x, y: x.astype(pg.bfloat16),
    lambda x, y: pg.scan(lambda h, row: (h + row, None), x[0], y)[0],
    lambda x, y: pg.scan(lambda h, row: (h * row, None), x[0], y)[0],
    lambda x, y: pg.scan(lambda h, row: (h * row, None), x[0], y, reverse=True)[0],
    *map(with_attribute, (1, 1.0, True, "1", (1,), ((1,),), 0.1, 0.1 + 2e-17, np.float32(0.1), None)),
]


def test_each_difference_changes_it_and_nothing_else_does():
    digests = [*map(digest, DIFFERENT)]
    assert None not in digests and len(set(digests)) == len(DIFFERENT)
    assert [*map(digest, DIFFERENT)] == digests


@pytest.mark.parametrize("value", [object(), len, lambda: 0])
def test_a_graph_has_none_if_an_attribute_has_no_lasting_name(value):
    assert digest(with_attribute(value)) is None


def test_a_graph_has_none_if_an_op_comes_from_outside_the_package():
    mine = Op("negative", "elementwise", lambda x: x.type, operands=Operands("x"))
    assert digest(lambda x, y: pg.Array(mine(x._node))) is None
