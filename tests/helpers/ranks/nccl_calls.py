"""Counts the calls into NCCL, and stands in for it and for a GPU's second stream where there is no GPU."""

import contextlib
import ctypes
import types
from collections import Counter, deque

import numpy as np

import parigrad as pg
from parigrad.backends.cpu.backend import CpuBackend
from parigrad.distributed import nccl

counts = Counter()
# As nccl.h numbers them.
_DTYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
_HANDLE, _STREAM, _IDENTITY = 0x7F00_0000_1000, 0x7F00_0000_2000, bytes(range(128))


def watch(mock):
    real = nccl._call

    def counted(name, *arguments):
        counts[name] += 1
        real(name, *arguments)

    nccl._call = counted
    if mock:
        stand_in = _Mock()
        functions = {
            name: ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(getattr(stand_in, name))
            for name, arguments in nccl.SIGNATURES.items()
        }
        nccl.library = lambda: types.SimpleNamespace(**functions)
        CpuBackend.new_side_stream = lambda backend: stand_in


def _at(address, count, dtype):
    dtype = np.dtype(_DTYPES[dtype])
    return np.frombuffer((ctypes.c_uint8 * (count * dtype.itemsize)).from_address(address), dtype)


class _Mock:
    """NCCL's calls on MPI's own collectives. Work is done only when it is awaited, so whatever reads a result too
    early, or reuses an operand's memory, goes wrong."""

    address, context = _STREAM, contextlib.nullcontext()

    def __init__(self):
        from mpi4py import MPI

        self._ranks, self.gpu = MPI.COMM_WORLD.Dup(), b"GPU %d" % pg.distributed.rank()
        self._groups, self._has_branched = deque(), False

    def branch(self):
        self._has_branched = True

    def mark(self):
        self._has_branched = False
        return lambda: [work() for work in self._groups.popleft()]

    def ncclGetUniqueId(self, identity):
        ctypes.memmove(identity, _IDENTITY, 128)
        return 0

    def ncclCommInitRank(self, handle, size, identity, rank):
        handle[0] = _HANDLE
        return int((size, bytes(identity), rank) != (self._ranks.size, _IDENTITY, self._ranks.rank))

    def ncclGroupStart(self):
        self._groups.append([])
        return int(not self._has_branched)

    def ncclGroupEnd(self):
        return 0

    def ncclGetErrorString(self, status):
        return 0

    def _queue(self, collective, source, target, where, op=0):
        def work():
            target[:] = collective(self._ranks.allgather(source))

        self._groups[-1].append(work)
        return int((*where, op) != (_HANDLE, _STREAM, 0))

    def ncclAllReduce(self, source, target, count, dtype, op, *where):
        return self._queue(sum, _at(source, count, dtype), _at(target, count, dtype), where, op)

    def ncclReduceScatter(self, source, target, count, dtype, op, *where):
        source, target = _at(source, count * self._ranks.size, dtype), _at(target, count, dtype)
        return self._queue(lambda all: sum(all).reshape(-1, count)[self._ranks.rank], source, target, where, op)

    def ncclBroadcast(self, source, target, count, dtype, root, *where):
        return self._queue(lambda all: all[root], _at(source, count, dtype), _at(target, count, dtype), where)

    def ncclAllGather(self, source, target, count, dtype, *where):
        source, target = _at(source, count, dtype), _at(target, count * self._ranks.size, dtype)
        return self._queue(np.concatenate, source, target, where)
