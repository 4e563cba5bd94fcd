"""What the cpu back end takes from the compiler."""

from parigrad.core.host import InstructionSet
from parigrad.ir.cpu.processor import Processor
from parigrad.library.target import Target


def make_target(isa: InstructionSet, threads: int) -> Target:
    features = tuple(sorted(filter(None, isa.features.split(","))))
    return Target("cpu", Processor(isa.lanes, isa.registers, threads), f"{isa.triple} {isa.cpu}", features)
