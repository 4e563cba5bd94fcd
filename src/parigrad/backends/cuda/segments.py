"""Runs the steps of a plan one launch at a time."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Protocol

from cuda.bindings import driver

from parigrad.backends.allocator import Buffer
from parigrad.backends.base import Backend
from parigrad.backends.cuda.call_table import CallTable, CFunction, Given
from parigrad.backends.cuda.context import Context, checked
from parigrad.backends.executable import KernelCode
from parigrad.backends.kernel_cache import LoadedKernel
from parigrad.compiler.plan import Step
from parigrad.core.sizes import is_sized

_DEFAULT_SHARED_BYTES = 48 << 10


class Launcher(LoadedKernel, Protocol):
    uses_workspace: bool

    def launch(self, addresses: Sequence[int]) -> None: ...


class GeneratedKernel:
    uses_workspace = False

    def __init__(
        self, context: Context, code: KernelCode, cubin: bytes, width: int, sets: int, is_dependent_launch: bool
    ) -> None:
        module = checked(driver.cuModuleLoadData(cubin))
        self.code, self.nbytes = code, 2 * len(cubin) + Backend.kernel_bytes  # The driver keeps a copy on the host.
        self.unload: Callable[[], None] | None = lambda: checked(driver.cuModuleUnload(module))
        self._function = checked(driver.cuModuleGetFunction(module, code.name.encode()))
        if code.shared_memory_bytes > _DEFAULT_SHARED_BYTES:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self._function, limit, code.shared_memory_bytes))
        self._width, self._table = width, (ctypes.c_uint64 * (len(code.sizes) + width * sets))()
        self._parameters = ctypes.c_void_p(ctypes.addressof(self._table))
        self._parameters_address = ctypes.addressof(self._parameters)
        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = 1 if is_sized(code.programs) else code.programs, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = code.threads, 1, 1
        config.sharedMemBytes, config.hStream = code.shared_memory_bytes, context.stream
        self._stream, self._attributes = context.stream, []
        if is_dependent_launch:
            self._attributes = [early := driver.CUlaunchAttribute()]
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1

    def launch(self, addresses: Sequence[int]) -> None:
        self._table[: len(addresses)] = list(addresses)
        self._config.gridDimY = len(addresses) // self._width
        checked(driver.cuLaunchKernelEx(self._config, self._function, self._parameters_address, 0))

    def launch_sized(self, programs: int, sizes: Sequence[int], addresses: Sequence[int]) -> None:
        self._table[: len(sizes) + len(addresses)] = [*sizes, *addresses]
        self._config.gridDimX, self._config.gridDimY = programs, len(addresses) // self._width
        if programs:
            checked(driver.cuLaunchKernelEx(self._config, self._function, self._parameters_address, 0))

    def add_to(self, table: CallTable, launch: CFunction, addresses: Sequence[Given]) -> None:
        """The configuration is a `CUlaunchConfig`, whose first seven fields have 32 bits each."""
        code, sets, attributes = self.code, len(addresses) // self._width, self._attributes
        extents = [code.programs + (sets << 32), 1 + (code.threads << 32), 1 + (1 << 32), code.shared_memory_bytes]
        config = table.block(
            [*extents, int(self._stream), attributes[0].getPtr() if attributes else 0, len(attributes)]
        )
        parameters = table.block([table.block([*code.sizes, *addresses], len(self._table))])
        table.call(launch, config, int(self._function), parameters, 0, unless_zero=code.programs)


class KernelAtSizes:
    """A kernel with run-time sizes, and their values in one step."""

    uses_workspace, nbytes = False, 0

    def __init__(self, kernel: GeneratedKernel, step: Step) -> None:
        self._kernel, self._numbers = kernel, step.bound((kernel.code.programs, kernel.code.sizes))
        self.unload: Callable[[], None] | None = None

    def launch(self, addresses: Sequence[int]) -> None:
        self._kernel.launch_sized(*self._numbers, addresses)


class Launches:
    def __init__(self, context: Context, steps: Sequence[Step], launchers: Sequence[Launcher]) -> None:
        self.context, self.count = context, len(steps)
        self.launches = [
            (launcher, [region.address for regions in step.arguments for region in regions])
            for step, launcher in zip(steps, launchers, strict=True)
        ]

    def __call__(self, buffers: Sequence[Buffer]) -> None:
        with self.context:
            self.run(buffers)

    def run(self, buffers: Sequence[Buffer]) -> None:
        """Within the context."""
        for launcher, addresses in self.launches:
            launcher.launch([buffers[slot].address + offset for slot, offset in addresses])

    def run_part(self, buffers: Sequence[Buffer], start: int, count: int) -> None:
        """Launch by launch, also in a subclass that would replay a graph."""
        with self.context:
            for launcher, addresses in self.launches[start : start + count]:
                launcher.launch([buffers[slot].address + offset for slot, offset in addresses])


class NestedPlan:
    """A plan that stands in for one launch. Its inputs and results are that launch's arguments."""

    uses_workspace, nbytes = True, Backend.kernel_bytes

    def __init__(self, launches: Launches, arena: Buffer) -> None:
        self._launches, self._arena = launches.launches, arena
        self.unload: Callable[[], None] | None = None

    def launch(self, addresses: Sequence[int]) -> None:
        bases = [*addresses, self._arena.address]
        for launcher, places in self._launches:
            launcher.launch([bases[slot] + offset for slot, offset in places])
