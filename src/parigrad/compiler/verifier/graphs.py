"""The rules of a graph, and of a pass from one graph to another."""

from parigrad.compiler.pipeline import Draft
from parigrad.compiler.verifier.base import MalformedError, require
from parigrad.core.dtypes import part_dtype
from parigrad.core.errors import Error
from parigrad.graph.closed import ClosedGraph, Mapped
from parigrad.graph.node import ArrayType
from parigrad.graph.op import Node
from parigrad.library.loop.lowering import REPEAT
from parigrad.library.loop.op import LOOP
from parigrad.ops.sources import PLACEHOLDER, RESULT


def _types(made: Mapped) -> tuple[ArrayType, ...]:
    return tuple(x.type for x in made) if isinstance(made, tuple) else made.results or (made.type,)


def _listed(types: tuple[ArrayType, ...]) -> str:
    return ", ".join(map(str, types))


def verify_replacement(node: Node, made: Mapped) -> None:
    if _types(made) != _types(node):
        raise MalformedError(node, f"changes its type from {_listed(_types(node))} to {_listed(_types(made))}")


def verify_graph(graph: ClosedGraph) -> None:
    inputs = set(graph.inputs)
    for node in graph.inputs:
        require(node.op is PLACEHOLDER and len(inputs) == len(graph.inputs), node, "is no input of its own")
    for node in graph.outputs:
        require(not node.results, node, "is an output, but has several results")
    for node in graph.nodes():
        require(node.buffer is None, node, "holds a buffer")
        for operand in node.inputs:
            require(operand.serial < node.serial, node, "comes before its operand")
            require(bool(operand.results) == (node.op is RESULT), node, "confuses an array with several results")
        require(node.op.is_stored or node.inputs or node in inputs, node, "is not among the graph's inputs")
        _verify_type(node)
        if node.op is LOOP:
            verify_graph(ClosedGraph(node.attrs["body"].inputs, node.attrs["body"].outputs))
        elif node.op is REPEAT:
            verify_graph(node.attrs["repeated"].graph)


def _verify_type(node: Node) -> None:
    try:
        ruled = node.op.verified_types(node.inputs, node.attrs, node.type)
    except Error as error:
        raise MalformedError(node, f"breaks its op's rule: {error}") from error
    types = tuple(ArrayType(*x) for x in (ruled if type(ruled) is list else [ruled]))
    if types != _types(node):
        raise MalformedError(node, f"has the type {_listed(_types(node))}, where its op's rule gives {_listed(types)}")


def verify_interface(before: Draft, after: Draft) -> None:
    """Inputs and outputs are memory, so they may change shape, and be complex numbers or their parts."""
    has_new_report = bool(after.bounds_checks) and not before.bounds_checks
    outputs = after.graph.outputs[: -1 if has_new_report else None]
    for olds, news in (before.graph.inputs, after.graph.inputs), (before.graph.outputs, outputs):
        if len(olds) != len(news):
            raise MalformedError([*olds, *news][0], f"is one of {len(olds)} inputs or outputs that become {len(news)}")
        for old, new in zip(olds, news, strict=True):
            if old.type.nbytes != new.type.nbytes or part_dtype(old.dtype) is not part_dtype(new.dtype):
                raise MalformedError(old, f"is an input or an output, and changes its type to {new.type}")
