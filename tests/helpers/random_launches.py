"""Launches that compute nothing, in random programs, for the passes that only order and place them."""

from parigrad.compiler.passes.describe import Launch, Stored, copying
from parigrad.core.devices import CPU
from parigrad.core.dtypes import float16, float32
from parigrad.graph.node import ArrayType
from parigrad.ops.sources import placeholder


def array(size, dtype=float32):
    return Stored(placeholder(ArrayType((size,), dtype), CPU))


def launch(inputs, outputs, replaceable=()):
    """Those whose first outputs have one type share a kernel."""
    return Launch(copying(outputs[0].type), [*inputs], [*outputs], [*replaceable], ("copy",), ("", 0))


def random_launches(generator, count, sizes=(64, 128, 192, 1000, 4096)):
    """The inputs, and launches that mostly read recent arrays, as layers do."""

    def fresh():
        return array(generator.choice(sizes), generator.choice([float32, float32, float16]))

    inputs, launches = [fresh() for _ in range(4)], []
    known = [*inputs]
    for _ in range(count):
        reads = [generator.choice(known[-6:] if generator.random() < 0.8 else known) for _ in range(3)]
        reads = [*dict.fromkeys(reads[: generator.randint(1, 3)])]
        outputs = [fresh() for _ in range(generator.choice([1, 1, 2]))]
        launches.append(launch(reads, outputs, [x for x in reads if generator.random() < 0.6]))
        known += outputs
    return inputs, launches
