"""Runs a function of arrays with run-time sizes, beneath the tracer, and compares its bits with the fixed plan's.

    harness = Sized(lambda x, w: (x @ w).sum(0), lambda rows: [(rows, 8), (8, 5)], device)
    harness.check((7,), (100,), (33,))
    assert harness.plans == 1 and not harness.pins

`shapes` gets one argument for each variable, and gives each input's shape, or a pair of a shape and a dtype.
Integers are drawn from 0 to `bound`, which may be a function of the variables too.
"""

import numpy as np

import parigrad as pg
from parigrad.arrays.array import Array
from parigrad.backends import available, backend_for
from parigrad.compiler.plan import Recorded, kernels_of
from parigrad.core.dtypes import as_dtype
from parigrad.core.modes import using_mode
from parigrad.core.sizes import Assumptions, variable
from parigrad.core.trees import flatten
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.ops.sources import data, placeholder
from parigrad.runtime.lock import lock
from parigrad.runtime.sized import SizedGraph


def _types(shapes):
    pairs = [x if x and isinstance(x[0], tuple) else (x, pg.float32) for x in shapes]
    return [ArrayType(tuple(shape), as_dtype(dtype)) for shape, dtype in pairs]


class Sized:
    def __init__(self, f, shapes, device="cpu", bound=2):
        self.f, self.shapes, self.bound, self.device = f, shapes, bound, available(str(device))
        self.backend = backend_for(self.device)
        self.graphs = []  # Each trace's conditions, and its SizedGraph.
        self.loads = 0  # How often a new size found no plan loaded with kernels that hold for it.

    def closed(self, values):
        """The conditions of a trace with run-time sizes, and its graph."""
        with (assumptions := Assumptions(values)).active(), using_mode("holds_backlog", True):
            types = _types(self.shapes(*map(variable, range(len(values)))))
            inputs = [placeholder(x, self.device) for x in types]
            with pg.default_device(str(self.device)):
                outputs = [x._node for x in flatten(self.f(*map(Array, inputs)))[0]]
        return assumptions.conditions, ClosedGraph(inputs, outputs)

    def inputs(self, values, seed=0):
        generator, bound = np.random.default_rng(seed), self.bound(*values) if callable(self.bound) else self.bound
        drawn = [
            (generator.integers(0, bound, shape) if dtype.kind in "iub" else generator.standard_normal(shape), dtype)
            for shape, dtype in _types(self.shapes(*values))
        ]
        return [pg.asarray(np.asarray(x).astype(dtype), device=str(self.device)) for x, dtype in drawn]

    def executable(self, values):
        graph = next((graph for conditions, graph in self.graphs if conditions.hold(values)), None)
        if graph is None:
            conditions, closed = self.closed(values)
            graph = SizedGraph(Recorded(closed, {}, self.backend.target), self.backend)
            self.graphs.append((conditions, graph))
        with lock:
            before = list(graph._loaded)
            executable = graph.at(tuple(values))
        assert executable is not None, f"no plan with run-time sizes for {values}: {self.report()}"
        self.loads += not any(graph._loaded[0] is each for each in before)
        return executable

    def run(self, values, arrays):
        executable = self.executable(values)
        with lock:
            buffers = executable.run([x._node.buffer for x in arrays], executable.reserve(), "wait")
        return [Array(data(*pair, self.device)).numpy() for pair in zip(buffers, executable.plan.outputs, strict=False)]

    def fixed(self, arrays):
        with pg.default_device(str(self.device)):
            return [x.numpy() for x in flatten(pg.compile(self.f)(*arrays))[0]]

    def check(self, *cases):
        """Each case has the variables' values, all 2 or more."""
        for values in cases:
            arrays = self.inputs(values)
            for actual, wanted in zip(self.run(values, arrays), self.fixed(arrays), strict=True):
                assert actual.shape == wanted.shape and actual.dtype == wanted.dtype
                if actual.tobytes() != wanted.tobytes():
                    np.testing.assert_array_equal(actual, wanted, err_msg=f"with sizes {values}")
                    assert np.isnan(wanted.astype(np.float64)).any(), f"signs of zeros differ with sizes {values}"
        return self

    @property
    def plans(self):
        return sum(len(graph.executable.plans) for _, graph in self.graphs)

    def most_kernels(self, prefix):
        """The most variants that any call of an op whose name starts so has needed."""
        variants = [pair for _, graph in self.graphs for pair in graph.executable.variants.items()]
        return max(len(found) for spec, found in variants if getattr(spec, "op", "").startswith(prefix))

    def _conditions(self):
        for conditions, graph in self.graphs:
            yield "trace", conditions
            yield from (("plan", each) for each, _ in graph.executable.plans)
            names = {x.spec: x.ops for _, plan in graph.executable.plans for x in kernels_of(plan.steps)}
            for spec, variants in graph.executable.variants.items():
                yield from ((f"kernel {names.get(spec)}", x.assumed.conditions) for x in variants)

    @property
    def pins(self):
        """The conditions that leave something just one value."""
        return [f"{name}: {x}" for name, conditions in self._conditions() for x in conditions if x.least == x.most]

    def report(self):
        """All conditions but those that only huge sizes fail."""
        lines = []
        for name, conditions in self._conditions():
            if tight := [str(x) for x in conditions if x.most < 1 << 19 or x.least > -np.inf or x.excluded]:
                lines.append(f"{name}: {'; '.join(tight)}")
        return "\n".join(lines)
