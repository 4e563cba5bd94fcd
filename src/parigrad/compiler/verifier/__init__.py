"""Checks what must hold after each pass. The tests and `pg.check` run it."""

from parigrad.compiler.pipeline import Draft, Pass
from parigrad.compiler.verifier.base import MalformedError
from parigrad.compiler.verifier.graphs import verify_graph, verify_interface, verify_replacement
from parigrad.compiler.verifier.groups import verify_groups
from parigrad.compiler.verifier.launches import verify_addresses, verify_steps
from parigrad.core.sizes import without_guards
from parigrad.graph.closed import Mapped, on_replacement
from parigrad.graph.op import Node

__all__ = ["MalformedError", "run_verified", "verify_graph"]


def run_verified(each: Pass, before: Draft) -> Draft:
    """Applies the pass, and raises `MalformedError` if it breaks a rule."""
    token = on_replacement.set(_verify_replacement)
    try:
        after = each.apply(before)
        with without_guards():
            _verify(before, after)
    except MalformedError as error:
        error.pass_name = each.name
        raise
    finally:
        on_replacement.reset(token)
    return after


def _verify_replacement(node: Node, made: Mapped) -> None:
    with without_guards():
        verify_replacement(node, made)


def _verify(before: Draft, after: Draft) -> None:
    if after.graph is not before.graph:
        verify_graph(after.graph)
        verify_interface(before, after)
    if after.groups is not before.groups:
        verify_groups(after)
    if after.steps is not before.steps:
        verify_steps(after)
    if after.addresses is not before.addresses:
        verify_addresses(after)
