"""Gives a running check faulty kernels, and sees for itself whether they changed anything."""

import importlib
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from parigrad.backends import backend_for, current_device
from parigrad.compiler.plan import Step
from parigrad.core.dtypes import uint8
from parigrad.core.shapes import round_up
from parigrad.graph.node import ArrayType
from parigrad.ir import terms
from parigrad.ir.specs import Fused
from parigrad.runtime import plan_cache

# For each kind of device: the module that builds its kernels, and the back end's table of the loaded ones.
_BUILDERS = {
    "cpu": ("parigrad.backends.cpu.backend", "_kernels"),
    "cuda": ("parigrad.backends.cuda.target", "_launchers"),
    "webgpu": ("parigrad.backends.webgpu.backend", "_pipelines"),
}


class Change(NamedTuple):
    """A launch whose results were not the sound kernel's."""

    kernel: int
    step: Step
    outputs: list  # For each that differed: the number of its set of arguments, and its own.

    def lines(self, op=None):
        """Where the user wrote the kernel's ops, or those of one name, on which a changed output depends."""
        is_fused = isinstance(self.step.spec, Fused)
        fused = self.step.spec if is_fused else self.step.spec.epilogue
        lines = set() if is_fused or op else {self.step.source}
        for launch, output in self.outputs if fused else ():
            behind = {fused.outputs[output]}
            for number, term in reversed(list(enumerate(fused.terms))):
                if number in behind and term.args:
                    behind.update(term.args)
                    if op in (None, term.op):
                        lines.add(self.step.lines[launch][number])
        return lines or (set() if op else {self.step.source})


@contextmanager
def generating(alter):
    """Has the default device's back end make each kernel as `alter(build)`, and forget it afterwards.

    The cache on disk needs no care, since its keys are the generated code.
    """
    backend = backend_for(current_device())
    name, table = _BUILDERS[backend.device.kind]
    module = importlib.import_module(name)
    with pytest.MonkeyPatch.context() as patch:
        build = module.build_kernel
        patch.setattr(module, "build_kernel", lambda spec, target: alter(lambda: build(spec, target)))
        patch.setattr(backend, table, {})
        yield


def sound_kernel(step):
    """The step's IR, built anew, or `None` if a vendor's library runs it."""
    built = []
    with generating(lambda build: built.append(build()) or built[0]):
        backend_for(current_device()).source(step)
    return built[0] if built else None


def miscompiling(op, rewrite):
    """An `alter` under which an elementwise op is `rewrite(apply, *operands)`, as after a fault in a template."""
    sound = terms.apply_elementwise

    def faulty(name, operands, *rest):
        if name != op:
            return sound(name, operands, *rest)
        return rewrite(lambda *given: sound(name, list(given), *rest), *operands)

    def alter(build):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(terms, "apply_elementwise", faulty)
            return build()

    return alter


class Watch:
    """Notes each step that runs, and gives those that `is_chosen` the kernel `alter(build)`.

    The sound kernel then runs too, on the same memory, and the faulty one's results are put back. So even for a race,
    a change is judged on the very bytes that the checker sees.
    """

    def __init__(self, is_chosen=lambda step: False, alter=None):
        self._is_chosen, self._alter = is_chosen, alter
        self._backend = backend_for(current_device())
        self._load = self._backend.load
        self.steps, self.changes = [], []

    @contextmanager
    def running(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(self._backend), "load", self._load_watched)
            patch.setattr(plan_cache, "_caches", {})
            yield self

    def _load_watched(self, plan, steps, replayed, table=None):
        self._load(plan, steps, False)  # Kernels compile faster together.
        segments = [self._watched(plan, step) for step in steps]

        def run(buffers):
            for segment in segments:
                segment(buffers)

        return run

    def _watched(self, plan, step):
        sound, faulty = self._load(plan, [step], False), None
        if self._is_chosen(step):
            with generating(self._alter):
                faulty = self._load(plan, [step], False)

        def run(buffers):
            if step not in self.steps:
                self.steps.append(step)
            if faulty is None:
                sound(buffers)
            elif outputs := self._differing(step, faulty, sound, buffers):
                self.changes.append(Change(self.steps.index(step), step, outputs))

        return run

    def _differing(self, step, faulty, sound, buffers):
        backend = self._backend
        regions = {
            (launch, output): (buffers[slot], offset, ArrayType((round_up(nbytes, 4),), uint8))  # Whole words.
            for launch, arguments in enumerate(step.arguments)
            for output, ((slot, offset), nbytes) in enumerate(arguments[step.input_count :])
        }

        def read():
            return {key: backend.read(*region).copy() for key, region in regions.items()}

        def write(contents):
            for key, (buffer, offset, _) in regions.items():
                backend.write(buffer, offset, contents[key])

        before = read()
        faulty(buffers)
        seen = read()
        write(before)  # An output may lie over an input.
        sound(buffers)
        right = read()
        write(seen)
        return [key for key in regions if seen[key].tobytes() != right[key].tobytes()]
