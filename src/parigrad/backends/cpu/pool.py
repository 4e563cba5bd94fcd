"""The thread pool, which is generated code too: a whole plan is one call, and workers never touch the interpreter.

Each step's tasks are dealt out in equal runs, so that a thread meets the rows that it wrote in the step before. A
thread that ends its run takes from the others, so the caller never waits for a worker that has not woken. Threads and
locks are CPython's portable ones, which need no GIL.
"""

import ctypes
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parigrad.backends.allocator import Buffer
from parigrad.backends.cpu.jit import Jit, keep_forever
from parigrad.core.host import InstructionSet
from parigrad.core.interrupts import Uninterrupted

# The pool's state is rows of 16 words, each on cache lines of its own:
#   row 0: epoch, threads, acquire, release, the present step     row 1: tasks not yet done
#   then for each thread: tasks left, the end of its run, and from word 8 on, in a line that few steps write to:
#   asleep, its lock, its scratch, its number, row 0's address
_ROW = 16
_SPINS = 1 << 14  # Some hundreds of microseconds: longer than the gap between two calls of a compiled step.

# A step is five words: the kernel, its arguments, all tasks, tasks for each set of arguments, arguments in a set.
STEP_WORDS = 5

# `bind_and_run` takes rows of three words. The first has the arguments of `run`. Each later one is a relocation: where
# a pointer goes, where its buffer's address is, and its offset. A zero ends them.
_SOURCE = """
define internal void @sweep(ptr %state, i64 %me, i64 %epoch) nounwind {
entry:
  %threads.at = getelementptr i64, ptr %state, i64 1
  %threads = load i64, ptr %threads.at
  %rows = getelementptr [16 x i64], ptr %state, i64 2
  %scratch.at = getelementptr [16 x i64], ptr %rows, i64 %me, i64 10
  %total.at = getelementptr [16 x i64], ptr %state, i64 1
  br label %queue
queue:
  %owner = phi i64 [%me, %entry], [%owner.next, %advance]
  %left.at = getelementptr [16 x i64], ptr %rows, i64 %owner
  br label %look
look:
  %done = phi i64 [0, %queue], [%done.next, %work]
  %seen = load atomic i64, ptr %left.at monotonic, align 8
  %some = icmp sgt i64 %seen, 0
  br i1 %some, label %claim, label %leave
claim:
  %left = atomicrmw sub ptr %left.at, i64 1 acquire
  %won = icmp sgt i64 %left, 0
  br i1 %won, label %work, label %leave
work:
  %end.at = getelementptr i64, ptr %left.at, i64 1
  %end = load i64, ptr %end.at
  %task = sub i64 %end, %left
  %step.at = getelementptr i64, ptr %state, i64 4
  %step = load ptr, ptr %step.at
  %scratch = load ptr, ptr %scratch.at
  call void @perform(ptr %step, i64 %task, ptr %scratch)
  %done.next = add i64 %done, 1
  br label %look
leave:  ; It reports at once, so that a step's end does not wait for a look at every other run.
  %none = icmp eq i64 %done, 0
  br i1 %none, label %advance, label %report
report:
  %ignored = atomicrmw sub ptr %total.at, i64 %done release
  br label %advance
advance:
  %after = add i64 %owner, 1
  %wraps = icmp eq i64 %after, %threads
  %owner.next = select i1 %wraps, i64 0, i64 %after
  %others = icmp ne i64 %owner.next, %me
  %now = load atomic i64, ptr %state monotonic, align 8
  %current = icmp eq i64 %now, %epoch  ; In a new step it starts from its own run.
  %more = and i1 %others, %current
  br i1 %more, label %queue, label %exit
exit:
  ret void
}

define internal void @perform(ptr %step, i64 %task, ptr %scratch) nounwind {
entry:
  %kernel = load ptr, ptr %step
  %table.at = getelementptr i64, ptr %step, i64 1
  %table = load ptr, ptr %table.at
  %each.at = getelementptr i64, ptr %step, i64 3
  %each = load i64, ptr %each.at
  %width.at = getelementptr i64, ptr %step, i64 4
  %width = load i64, ptr %width.at
  %set = udiv i64 %task, %each
  %own = urem i64 %task, %each
  %first = mul i64 %set, %width
  %arguments = getelementptr ptr, ptr %table, i64 %first
  call void %kernel(ptr %arguments, i64 %own, ptr %scratch)
  ret void
}

define void @run(ptr %state, ptr %steps, i64 %count) nounwind {
entry:
  %threads.at = getelementptr i64, ptr %state, i64 1
  %threads = load i64, ptr %threads.at
  %release.at = getelementptr i64, ptr %state, i64 3
  %release = load ptr, ptr %release.at
  %total.at = getelementptr [16 x i64], ptr %state, i64 1
  %rows = getelementptr [16 x i64], ptr %state, i64 2
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %finished]
  %step = getelementptr [5 x i64], ptr %steps, i64 %number
  %tasks.at = getelementptr i64, ptr %step, i64 2
  %tasks = load i64, ptr %tasks.at
  %lone = icmp eq i64 %tasks, 1
  br i1 %lone, label %alone, label %publish
alone:
  %scratch.at = getelementptr i64, ptr %rows, i64 10
  %scratch = load ptr, ptr %scratch.at
  call void @perform(ptr %step, i64 0, ptr %scratch)
  br label %finished
publish:
  %step.at = getelementptr i64, ptr %state, i64 4
  store ptr %step, ptr %step.at
  store atomic i64 %tasks, ptr %total.at monotonic, align 8
  br label %deal
deal:
  %thread = phi i64 [0, %publish], [%thread.next, %deal]
  %start = phi i64 [0, %publish], [%end, %deal]
  %thread.next = add i64 %thread, 1
  %share = mul i64 %tasks, %thread.next
  %end = udiv i64 %share, %threads
  %length = sub i64 %end, %start
  %left.at = getelementptr [16 x i64], ptr %rows, i64 %thread
  %end.at = getelementptr i64, ptr %left.at, i64 1
  store i64 %end, ptr %end.at
  store atomic i64 %length, ptr %left.at release, align 8
  %dealing = icmp ult i64 %thread.next, %threads
  br i1 %dealing, label %deal, label %announce
announce:
  %previous = atomicrmw add ptr %state, i64 1 seq_cst
  %epoch = add i64 %previous, 1
  br label %survey
survey:
  %worker = phi i64 [0, %announce], [%worker.next, %surveyed]
  %asleep.at = getelementptr [16 x i64], ptr %rows, i64 %worker, i64 8
  %asleep = load atomic i64, ptr %asleep.at seq_cst, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %surveyed, label %rouse
rouse:
  %still = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %woke = icmp eq i64 %still, 0
  br i1 %woke, label %surveyed, label %unlock
unlock:
  %lock.at = getelementptr i64, ptr %asleep.at, i64 1
  %lock = load ptr, ptr %lock.at
  call void %release(ptr %lock)
  br label %surveyed
surveyed:
  %worker.next = add i64 %worker, 1
  %surveying = icmp ult i64 %worker.next, %threads
  br i1 %surveying, label %survey, label %share.work
share.work:
  call void @sweep(ptr %state, i64 0, i64 %epoch)
  br label %wait
wait:
  %total = load atomic i64, ptr %total.at acquire, align 8
  %all = icmp eq i64 %total, 0
  br i1 %all, label %finished, label %idle
idle:
  PAUSE
  br label %wait
finished:
  %number.next = add i64 %number, 1
  %more = icmp ult i64 %number.next, %count
  br i1 %more, label %next, label %exit
exit:
  ret void
}

define void @bind_and_run(ptr %rows) nounwind {
entry:
  br label %next
next:
  %previous = phi ptr [%rows, %entry], [%row, %compare], [%row, %move]
  %row = getelementptr [3 x i64], ptr %previous, i64 1
  %place = load ptr, ptr %row
  %ended = icmp eq ptr %place, null
  br i1 %ended, label %start, label %compare
compare:
  %base.at.at = getelementptr i64, ptr %row, i64 1
  %base.at = load ptr, ptr %base.at.at
  %base = load i64, ptr %base.at
  %offset.at = getelementptr i64, ptr %row, i64 2
  %offset = load i64, ptr %offset.at
  %new = add i64 %base, %offset
  %old = load i64, ptr %place
  %same = icmp eq i64 %new, %old  ; A needless store would take the line from the other cores' caches.
  br i1 %same, label %next, label %move
move:
  store i64 %new, ptr %place
  br label %next
start:
  %state = load ptr, ptr %rows
  %steps.at = getelementptr i64, ptr %rows, i64 1
  %steps = load ptr, ptr %steps.at
  %count.at = getelementptr i64, ptr %rows, i64 2
  %count = load i64, ptr %count.at
  call void @run(ptr %state, ptr %steps, i64 %count)
  ret void
}

define void @work(ptr %row) nounwind {
entry:
  %asleep.at = getelementptr i64, ptr %row, i64 8
  %lock.at = getelementptr i64, ptr %row, i64 9
  %lock = load ptr, ptr %lock.at
  %me.at = getelementptr i64, ptr %row, i64 11
  %me = load i64, ptr %me.at
  %state.at = getelementptr i64, ptr %row, i64 12
  %state = load ptr, ptr %state.at
  %acquire.at = getelementptr i64, ptr %state, i64 2
  %acquire = load ptr, ptr %acquire.at
  br label %awake
awake:
  %epoch = load atomic i64, ptr %state acquire, align 8
  call void @sweep(ptr %state, i64 %me, i64 %epoch)
  br label %spin
spin:
  %spins = phi i64 [0, %awake], [%spins.next, %idle]
  %now = load atomic i64, ptr %state monotonic, align 8
  %same = icmp eq i64 %now, %epoch
  br i1 %same, label %idle, label %awake
idle:
  PAUSE
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins.next, SPINS
  br i1 %patient, label %spin, label %doze
doze:
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %last = load atomic i64, ptr %state seq_cst, align 8
  %quiet = icmp eq i64 %last, %epoch
  br i1 %quiet, label %sleep, label %retract
retract:
  %unseen = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %roused = icmp eq i64 %unseen, 0
  br i1 %roused, label %sleep, label %awake
sleep:
  %taken = call i32 %acquire(ptr %lock, i32 1)
  br label %awake
}
"""


def pool_source(isa: InstructionSet) -> str:
    pause, declaration = "call void @llvm.aarch64.hint(i32 1)", "declare void @llvm.aarch64.hint(i32)"
    if isa.is_x86:
        pause, declaration = "call void @llvm.x86.sse2.pause()", "declare void @llvm.x86.sse2.pause()"
    return _SOURCE.replace("PAUSE", pause).replace("SPINS", str(_SPINS)) + declaration


def aligned_bytes(nbytes: int, alignment: int = 128) -> np.ndarray:
    block = np.empty(nbytes + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + nbytes]


def _python_api(name: str, result: type | None, *arguments: type) -> ctypes._CFuncPtr:  # type: ignore[name-defined]
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Pool:
    """One caller at a time."""

    def __init__(self, jit: Jit, isa: InstructionSet, threads: int) -> None:
        keep_forever(library := jit.load(pool_source(isa), ["run", "bind_and_run", "work"]))
        run, bind_and_run, self._work = library.addresses
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(run)
        self.bind_and_run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(bind_and_run)
        self._threads, self.has_threads = threads, False
        self._scratch = aligned_bytes(0)
        self._state = aligned_bytes((2 + threads) * _ROW * 8).view(np.uint64).reshape(-1, _ROW)
        self.address = self._state.ctypes.data
        keep_forever(self._state)
        if hasattr(os, "register_at_fork"):  # Threads do not survive a fork.
            os.register_at_fork(after_in_child=functools.partial(setattr, self, "has_threads", False))

    def run(self, steps: int, count: int, shared_memory_bytes: int) -> None:
        """Runs the table of `count` steps at the address `steps`."""
        self.prepare(shared_memory_bytes)
        self._run(self.address, steps, count)

    def prepare(self, shared_memory_bytes: int) -> None:
        if not self.has_threads:
            with Uninterrupted():
                self._start()
        if self._scratch.size < shared_memory_bytes * self._threads:
            with Uninterrupted():
                self._scratch = aligned_bytes((shared_memory_bytes + 4095) // 4096 * 4096 * self._threads)
                self._share_scratch()

    def _share_scratch(self) -> None:
        share = self._scratch.size // self._threads
        self._state[2:, 10] = self._scratch.ctypes.data + share * np.arange(self._threads)

    def _start(self) -> None:
        pointer = ctypes.c_void_p
        acquire = _python_api("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)
        release = _python_api("PyThread_release_lock", None, pointer)
        state, self.has_threads = self._state, True
        state[:] = 0
        state[0, 1:4] = [self._threads, *(ctypes.cast(function, pointer).value or 0 for function in (acquire, release))]
        self._share_scratch()
        for number in range(1, self._threads):
            lock = _python_api("PyThread_allocate_lock", pointer)()
            acquire(lock, 1)
            state[2 + number, [9, 11, 12]] = lock, number, self.address
            # If the system refuses a thread, the others take its tasks.
            _python_api("PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer)(
                self._work, state[2 + number].ctypes.data
            )


class BoundSteps:
    """A copy of a table of steps that has most buffers' addresses built in. Native code fills in the `moving` ones.

    `uses` has, for each slot, the numbers of the `pointers` into its buffer, each with its offset.
    """

    def __init__(
        self,
        pool: Pool,
        steps: Any,
        pointers: Any,
        uses: Mapping[int, Sequence[tuple[int, int]]],
        shared_memory_bytes: int,
        buffers: Sequence[Buffer],
        moving: Sequence[int],
        owner: object,
    ) -> None:
        self._pool, self._shared_memory_bytes, self._moving = pool, shared_memory_bytes, moving
        self._owner = owner  # Of the kernels' code.
        self._steps, self._pointers = type(steps).from_buffer_copy(steps), type(pointers).from_buffer_copy(pointers)
        self.addresses: Any = (ctypes.c_uint64 * len(moving))()
        first, bases = ctypes.addressof(self._pointers), ctypes.addressof(self.addresses)
        self._steps[1::STEP_WORDS] = [x - ctypes.addressof(pointers) + first for x in steps[1::STEP_WORDS]]
        words = [pool.address, ctypes.addressof(self._steps), len(steps) // STEP_WORDS]
        places = {slot: place for place, slot in enumerate(moving)}
        for slot, its_uses in uses.items():
            for number, offset in its_uses:
                if slot in places:
                    words += [first + 8 * number, bases + 8 * places[slot], offset]
                else:
                    self._pointers[number] = buffers[slot].address + offset
        self.run = functools.partial(pool.bind_and_run, (ctypes.c_uint64 * (len(words) + 1))(*words))
        pool.prepare(shared_memory_bytes)

    def __call__(self, buffers: Sequence[Buffer]) -> None:
        self.addresses[:] = [buffers[slot].address for slot in self._moving]
        self._pool.prepare(self._shared_memory_bytes)
        self.run()
