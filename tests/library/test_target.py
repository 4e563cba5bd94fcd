"""Targets and kernel specs are plain data, and an op's folder loads only as far as it is needed."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from parigrad import library
from parigrad.backends.cpu import target as cpu
from parigrad.backends.cuda import target as cuda
from parigrad.backends.webgpu import target as webgpu
from parigrad.backends.webgpu.adapters import OPTIONAL_FEATURES, Abilities
from parigrad.compiler.lower import lower
from parigrad.compiler.plan import kernels_of
from parigrad.core.devices import CPU
from parigrad.core.dtypes import as_dtype
from parigrad.core.host import InstructionSet
from parigrad.graph.closed import ClosedGraph
from parigrad.graph.node import ArrayType
from parigrad.graph.op import OPS
from parigrad.ir.specs import Call
from parigrad.library.impl import build_kernel
from parigrad.ops.sources import placeholder
from parigrad.parity.reference.registered import find_reference

TARGETS = [
    cpu.make_target(InstructionSet("aarch64-unknown-linux-gnu", "generic", "+neon,+fp-armv8", 4, 32), threads=3),
    cuda.make_target("sm_90", has_cudnn=True),
    cuda.make_target("sm_121"),
    webgpu.make_target(Abilities(frozenset(OPTIONAL_FEATURES), 16, 1 << 30, 32 << 10, 256, 65535, None)),
]


def is_plain(value):
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str | bytes | np.dtype)


def python(script, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path]), **variables}
    return subprocess.run([sys.executable, "-c", script], env=environment, check=True, capture_output=True, text=True)


def test_targets_are_plain_and_print_alike_in_every_process():
    assert all(is_plain(dataclasses.astuple(target)) for target in TARGETS) and len(set(TARGETS)) == len(TARGETS)
    printed = python("import test_target; print(test_target.TARGETS)", PYTHONHASHSEED="12345").stdout
    assert printed.strip() == repr(TARGETS)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.kind} {target.architecture}")
def test_a_plain_spec_and_a_target_are_all_that_a_kernel_needs(target):
    calls = {}
    for op in OPS.values():
        for sample in op.samples[:1] if op.kind in ("composite", "opaque") else ():
            inputs = [placeholder(ArrayType(x.shape, as_dtype(x.dtype)), CPU) for x in sample.inputs(op.dtypes[0])]
            for step in kernels_of(lower(ClosedGraph(inputs, op.all(*inputs, **sample.attrs)), target).steps):
                assert is_plain(step.spec), step.spec
                if isinstance(step.spec, Call) and not step.on_host and not target.library_of(step.spec):
                    calls[step.spec.op] = step
    assert {"attention", "rope", "wkv_sweep", "fft_pass", "argsort"} <= set(calls)
    for name, step in calls.items():
        assert len(build_kernel(step.spec, target).arguments) == len(step.arguments[0])
        assert find_reference(name) is not None, f"{name} has no bounds.py"


def test_an_ops_record_imports_nothing_of_the_library_but_other_records():
    parts = {"op", "decomposition"}  # A long decomposition has a file of its own.
    paths = [path for path in Path(library.__file__).parent.glob("*/*.py") if path.stem in parts]
    sources = "".join(path.read_text() for path in paths)
    assert set(re.findall(r"parigrad\.library\S*?(\w+) import", sources)) == parts
