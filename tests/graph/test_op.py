"""An op's record: its named operands, its attributes and its type rule, and all that reads them."""

import itertools

import numpy as np
import pytest
from op_table import assert_matches, cases

import parigrad as pg
from parigrad import library
from parigrad.arrays.array import Array
from parigrad.compiler.verifier import MalformedError, verify_graph
from parigrad.core.devices import CPU
from parigrad.graph.closed import ClosedGraph, copy_node
from parigrad.graph.node import ArrayType
from parigrad.graph.op import LOWERED_OPS, OPS, Node, define_op, named_operands
from parigrad.graph.schema import FLAG, FLOAT, check_type
from parigrad.ir.layout import Layout
from parigrad.ir.specs import Call, Strided
from parigrad.library.attention.op import ATTENTION
from parigrad.library.matmul.op import MATMUL
from parigrad.library.rope.op import ROPE
from parigrad.ops.elementwise import EXP
from parigrad.ops.sources import placeholder


def array(*shape, dtype=pg.float32):
    return placeholder(ArrayType(shape, dtype), CPU)


Q, MASK, LENGTH = array(2, 3, 1, 4), array(2, 1, 3, 3, dtype=pg.bool), array(2, dtype=pg.int64)
OPTIONS = {"scale": 0.5, "causal": False}


@pytest.mark.parametrize(("mask", "kv_length"), [*itertools.product([None, MASK], [None, LENGTH])])
def test_optional_operands_are_found_by_name(mask, kv_length):
    by_name = ATTENTION(Q, Q, Q, mask=mask, kv_length=kv_length, **OPTIONS)
    by_place = ATTENTION(Q, Q, Q, mask, kv_length, **OPTIONS)
    again = ATTENTION(*by_name.inputs, **by_name.attrs)
    for node in (by_name, by_place, again):
        assert (node.inputs, node.attrs) == ((Q, Q, Q, *filter(None, (mask, kv_length))), by_name.attrs)
        given = named_operands(node)
        assert (given.q, given.v, given.mask, given.kv_length) == (Q, Q, mask, kv_length)
    operands = tuple(Strided(Layout.contiguous(x.shape), x.dtype) for x in again.inputs)
    found = named_operands(Call("attention", operands, again.results, tuple(again.attrs.items())))
    assert [x and x.dtype.name for x in (found.mask, found.kv_length)] == [mask and "bool", kv_length and "int64"]


def test_an_attribute_that_has_its_default_is_left_out():
    assert MATMUL(array(2, 2), array(2, 2), wide=False, tf32=True).attrs == {"tf32": True}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (lambda: ROPE(Q, array(7), array(3, 3), interleaved=False, backwards=False), r"cos \(7,\) and sin \(3, 3\)"),
        (lambda: ATTENTION(Q, array(4), Q, **OPTIONS), "must have four axes"),
        (lambda: ATTENTION(Q, Q, Q, scael=0.5, causal=False), "no attribute 'scael'. It takes scale, causal"),
        (lambda: ATTENTION(Q, Q, Q, scale=0.5), "causal is missing"),
        (lambda: ATTENTION(Q, Q, Q, scale="0.5", causal=False), "must be a finite float32"),
        (lambda: ATTENTION(Q, Q, **OPTIONS), r"operands \(q, k, v, mask\?, kv_length\?.*\), but was given 2"),
        (lambda: ATTENTION(Q, None, Q, **OPTIONS), "operand k is missing"),
        (lambda: ATTENTION(Q, Q, Q, LENGTH, **OPTIONS), "mask of int64"),
        (lambda: ATTENTION(Q, Q, Q, MASK, mask=MASK, **OPTIONS), "mask is given twice"),
        (lambda: ATTENTION(Q, Q, Q, MASK, absent=("kv_length",), **OPTIONS), "not optional operands that come before"),
        (lambda: MATMUL(array(2, 3), array(3, 4), array(3)), r"bias must be float32\[4\]"),
        (lambda: EXP(Q, base=2), "no attribute 'base'"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(record, message):
    with pytest.raises(pg.Error, match=message):
        record()


@pytest.fixture
def affine():
    """`x * gain * weight + bias`, or its negative. Nothing but this definition knows of it."""

    def type_rule(x, weight, bias, gain, negates=False):
        for name, operand in (("weight", weight), ("bias", bias)):
            if operand is not None:
                check_type("affine", name, operand, x.shape[-1:], x.dtype)
        return x.type

    def decomposition(x, weight, bias, gain, negates=False):
        y = x * gain if weight is None else x * gain * weight
        y = y if bias is None else y + bias
        return -y if negates else y

    attrs = {"gain": FLOAT, "negates": FLAG}
    yield define_op(
        "affine", "composite", type_rule, operands="x weight? bias?", attrs=attrs, decomposition=decomposition
    )
    OPS.pop("affine", None)


def test_a_new_op_is_recorded_differentiated_verified_saved_and_loaded(affine, device, tmp_path):
    def f(x, bias):
        return (Array(affine(x._value, bias=bias._value, gain=3.0, negates=True)) ** 2).sum()

    x, bias = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, -1, 2], np.float32)
    graph = pg.Graph()
    value, grads = pg.value_and_grad(f, argnums=(0, 1))(graph.input("x", (2, 3)), graph.input("bias", (3,)))
    graph.set_outputs(value, *grads)
    graph.save(path := tmp_path / "graph")
    assert b"affine" in path.read_bytes()
    y = 3 * x + bias
    found = pg.Session().compile(pg.Graph.load(path)).run(x=x, bias=bias)
    assert [x.tolist() for x in found] == [(y * y).sum(), (6 * y).tolist(), (2 * y).sum(0).tolist()]

    operands = [array(2, 3), array(3), array(4)]
    node = affine(operands[0], bias=operands[1], gain=1.0)
    verify_graph(ClosedGraph(operands, [node]))
    with pytest.raises(MalformedError, match=r"bias must be float32\[3\]"):
        verify_graph(ClosedGraph(operands, [copy_node(node, operands[::2])]))
    del OPS["affine"]
    with pytest.raises(pg.FileError, match="no such op"):
        pg.Graph.load(path)


def every_op():
    library.load("lowering")
    return [*OPS.values(), *LOWERED_OPS.values()]


@pytest.mark.parametrize("op", every_op(), ids=str)
def test_the_verifier_refuses_an_attribute_that_is_not_declared(op):
    operands = [array(2)] * op.operands.required
    node = Node(op, tuple(operands), {"scael": 1}, (2,), pg.float32, CPU)
    with pytest.raises(pg.ArgumentError, match="no attribute 'scael'"):
        op.verified_types(node.inputs, node.attrs, node.type)


def misfits(inputs):
    """The inputs, with one of them changed in rank, in one extent or in dtype."""
    for place, x in enumerate(inputs):
        changed = [x[None], x.astype(pg.int16), x.astype(pg.float64), *([x[0]] if x.ndim and len(x) else [])]
        changed += [x.take(range(x.shape[axis] // 2), axis) for axis in range(x.ndim)]
        for other in changed:
            if (other.shape, other.dtype) != (x.shape, x.dtype):
                yield [*inputs[:place], np.asarray(other), *inputs[place + 1 :]]


def is_small_and_first(case):
    is_plain = case.op.kind == "elementwise" and case.op.name not in ("where", "add", "threefry", "holomorphic")
    counts = [len(each.draws) for each in case.op.samples]  # A later sample may have other optional operands.
    is_new = counts.index(counts[case.number]) == case.number or case.op is ATTENTION and case.number == 4
    return case.dtype is case.op.dtypes[0] and is_new and case.op.is_stored and not is_plain


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("case", cases(is_small_and_first), ids=str)
def test_odd_operands_are_refused_or_give_the_reference_s_result(case, on_cpu):
    """Whatever the record accepts can come from a file, so the compiler must be ready for it."""
    for inputs in misfits(case.inputs()):
        nodes = [array(*x.shape, dtype=pg.asarray(x).dtype) for x in inputs]
        try:
            case.op.verified_types(nodes, case.sample.attrs)
        except pg.Error:
            continue
        sizes = case.op.trusted_indices(*nodes, **case.sample.attrs) if case.op.trusted_indices else {}
        inputs = [
            x % sizes[name] if name in sizes else x for name, x in zip(case.op.operands.names * 3, inputs, strict=False)
        ]
        results = case.apply(*map(pg.asarray, inputs))
        pg.eval(results)
        if all(x.size for x in inputs):  # Some references take no empty operand.
            for actual, expected in zip(results, case.reference(*inputs), strict=True):
                assert_matches(
                    actual, expected, case.accuracy, precision=case.dtype if case.dtype.kind == "f" else None
                )
