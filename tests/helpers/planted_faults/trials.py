"""Draws a program, a kernel and a site from a seed, plants the fault, and marks the checker's answer."""

import functools
import itertools
import random
from typing import NamedTuple

import parigrad as pg
from parigrad.ir.kernel import Kernel
from planted_faults import programs
from planted_faults.mutations import sites
from planted_faults.planting import Watch, sound_kernel


class Trial(NamedTuple):
    what: str
    verdict: str  # "harmless" if nothing changed, else "located", "mislocated" or "missed".
    kernel: Kernel  # The faulty one.


def check(program, seed, watch):
    arguments = program.arguments(seed)
    with watch.running():
        return pg.check(program.function, *arguments, grad=program.grad)


def verdict(report, changes, op=None):
    fault = report.first_fault
    if not changes:
        assert report.ok, f"a false alarm: {fault}"
        return "harmless"
    if report.ok:
        return "missed"
    # A fault can be too small to tell in its kernel's first launch, and plain in a later one.
    is_located = fault.file == programs.__file__ and any(
        fault.kernel == change.kernel and (fault.file, fault.line) in change.lines(op) for change in changes
    )
    return "located" if is_located and fault.kind != "unstable" else "mislocated"


@functools.cache
def kernels_of(program, device):
    """A step for each generated kernel of the program, with its IR."""
    report = check(program, 0, watch := Watch())
    assert report.ok, f"a false alarm on {program}: {report.first_fault}"
    steps = {step.spec: step for step in watch.steps}.values()
    return [(step, kernel) for step in steps if (kernel := sound_kernel(step)) is not None]


def plant(kind, device, program, seed):
    """Gives `None` if the program has no site for this kind of fault."""
    rng = random.Random(f"{kind} {seed}")
    choices = [(step, found) for step, kernel in kernels_of(program, device) if (found := sites(kind, kernel, step))]
    if not choices:
        return None
    chosen, found = rng.choice(choices)
    number, details = rng.randrange(len(found)), rng.random()
    planted = []

    def alter(build):
        kernel = build()
        planted.append(sites(kind, kernel, chosen)[number].edit(random.Random(details)) or kernel)
        return planted[-1]

    report = check(program, seed, watch := Watch(lambda step: step.spec == chosen.spec, alter))
    what = f"seed {seed}, {program}, kernel of {'+'.join(chosen.ops)}, site {number}: {found[number].what}"
    return Trial(f"{what}. Reported: {report.first_fault}", verdict(report, watch.changes), planted[0])


def trials(kind, device, among, series=0):
    """An endless, repeatable series. Each round takes every program once."""
    rng, seeds = random.Random(f"{kind} {series}"), itertools.count(1 + 1000 * series)
    while True:
        has_sites = False
        for program in rng.sample(among, len(among)):
            if (trial := plant(kind, device, program, next(seeds))) is not None:
                has_sites = True
                yield trial
        assert has_sites, f"no program has a place for a {kind}"
