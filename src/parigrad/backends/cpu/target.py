"""What the cpu back end takes from the compiler."""

from parigrad.core.host import Dots, InstructionSet
from parigrad.ir.cpu.processor import Processor
from parigrad.library.target import Target


def make_target(isa: InstructionSet, threads: int, dots: Dots = "none") -> Target:
    features = tuple(sorted(filter(None, isa.features.split(","))))
    return Target("cpu", Processor(isa.lanes, isa.registers, threads, dots), f"{isa.triple} {isa.cpu}", features)
