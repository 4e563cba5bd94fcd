"""Executables in the disk cache, so that a later process neither plans nor builds IR.

The cache checks each entry against its key, and holds machine code anyway, so an entry is trusted as far as a pickle
needs. Any trouble with one costs only time.
"""

import dataclasses
import io
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from parigrad.backends import disk_cache
from parigrad.backends.base import Backend
from parigrad.backends.executable import NativeExecutable, SizedExecutable
from parigrad.compiler.plan import Plan, Recorded, Step
from parigrad.core.dtypes import as_dtype
from parigrad.core.heap import collector_paused
from parigrad.core.modes import Source
from parigrad.core.source_digest import is_as_imported, source_digest
from parigrad.runtime.fingerprint import fingerprint

# They fold constants, and do the arithmetic behind the tables in some kernels.
_LIBRARIES = f"{sys.version} {np.__version__} {ml_dtypes.__version__}"


class CacheSlot(NamedTuple):
    """Where an executable is stored, and the lines of this process's program that its plan should name."""

    key: str
    sources: tuple[Source, ...]


@collector_paused
def slot_for(recorded: Recorded, backend: Backend) -> CacheSlot | None:
    """`None` if no key could cover all that decides the code."""
    if (compiler := source_digest()) is None or (graph := fingerprint(recorded.graph)) is None:
        return None
    facts = compiler, _LIBRARIES, backend.compiler_identity, recorded.target, [*recorded.updates.items()], graph.digest
    return CacheSlot(f"executable {facts!r}", graph.sources)


def recall(slot: CacheSlot, recorded: Recorded) -> NativeExecutable | None:
    content = disk_cache.recall(slot.key)
    return None if content is None else decode(content, slot, recorded)


def store(slot: CacheSlot, executable: NativeExecutable) -> None:
    if is_as_imported():
        disk_cache.store(slot.key, encode(executable, slot))


class _DTypePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Dtypes are compared with `is`, and NumPy would make new ones."""
        return (as_dtype, (value.type,)) if isinstance(value, np.dtype) else NotImplemented


def encode(executable: NativeExecutable, slot: CacheSlot) -> bytes:
    return _pickled((dataclasses.replace(executable.plan, recorded=None), executable.kernels, slot.sources))


def _pickled(value: object) -> bytes:
    _DTypePickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def store_sized(slot: CacheSlot, executable: SizedExecutable) -> None:
    if is_as_imported():
        disk_cache.store(f"sized {slot.key}", _pickled((executable, slot.sources)))


@collector_paused
def recall_sized(slot: CacheSlot) -> SizedExecutable | None:
    if (content := disk_cache.recall(f"sized {slot.key}")) is None:
        return None
    executable, sources = pickle.loads(content)
    moved = dict(zip(sources, slot.sources, strict=True))
    return dataclasses.replace(executable, plans=[(when, _with_lines(plan, moved)) for when, plan in executable.plans])


@collector_paused
def decode(content: bytes, slot: CacheSlot, recorded: Recorded) -> NativeExecutable:
    plan, kernels, sources = pickle.loads(content)
    if sources != slot.sources:
        plan = _with_lines(plan, dict(zip(sources, slot.sources, strict=True)))
    return NativeExecutable(dataclasses.replace(plan, recorded=recorded), kernels)


def _with_lines(plan: Plan, moved: Mapping[Source, Source]) -> Plan:
    """For the same computation written elsewhere, so that errors and profiles name the lines that are running now."""

    def relabelled(steps: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(
            step._replace(
                source=moved.get(step.source, step.source),
                lines=tuple(tuple(map(moved.get, each, each)) for each in step.lines),
                body=relabelled(step.body),
            )
            for step in steps
        )

    checks = tuple(check._replace(source=moved.get(check.source, check.source)) for check in plan.bounds_checks)
    return dataclasses.replace(plan, steps=relabelled(plan.steps), bounds_checks=checks)
