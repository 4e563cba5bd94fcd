"""Runs the two host steps of a collective among ranks."""

from collections.abc import Sequence

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.compiler.plan import Step
from parigrad.graph.node import ArrayType
from parigrad.ir.specs import Call
from parigrad.library.collective.op import AWAIT, Collective


def collective_of(step: Step) -> Collective | None:
    return step.spec.attr("collective") if step.on_host and isinstance(step.spec, Call) else None


def run_collective(backend: Backend, step: Step, buffers: Sequence[Buffer]) -> None:
    call, collective = step.spec, collective_of(step)
    assert isinstance(call, Call) and collective is not None
    if call.op == AWAIT:
        collective.finish()
        return
    places = [(buffers[region.address.slot], region.address.offset) for region in step.arguments[0]]
    types = [ArrayType(operand.shape, operand.dtype) for operand in call.operands]
    collective.start(backend, types, places[: step.input_count], places[step.input_count :])
