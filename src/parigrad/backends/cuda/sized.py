"""Launches steps that have run-time sizes. A CUDA graph would have to be rewritten for each size, node by node."""

from collections.abc import Mapping, Sequence

from cuda.bindings import driver

from parigrad.backends.allocator import Buffer
from parigrad.backends.cuda.blas import Gemm
from parigrad.backends.cuda.call_table import CallTable, CFunction, Given
from parigrad.backends.cuda.context import Context, checked
from parigrad.backends.cuda.segments import GeneratedKernel, Launches
from parigrad.compiler.plan import Step
from parigrad.core.sizes import Values, evaluator
from parigrad.ir.specs import Call

_CUDA_12 = 12000


def _launch_function() -> CFunction:
    address = checked(driver.cuGetProcAddress(b"cuLaunchKernelEx", _CUDA_12, 0))
    return CFunction(int(address), lambda status: checked((driver.CUresult(status),)))


class LaunchTable:
    """Binding it to sizes changes nothing. All the work is done as it runs, and a device's segments take turns."""

    def __init__(
        self,
        context: Context,
        steps: Sequence[Step],
        runners: Sequence[GeneratedKernel | Gemm],
        gemms: Mapping[Gemm, Sequence[int]],
    ) -> None:
        """`gemms` has the numbers for each one's `choose`. A run is given addresses, then sizes of workspace."""
        self.context, self._runners = context, runners  # They own what the calls refer to.
        self._slots = sorted({region.address.slot for step in steps for each in step.arguments for region in each})
        self._gemms = [(gemm, evaluator(numbers)) for gemm, numbers in gemms.items()]
        given = {source: number for number, source in enumerate([*self._slots, *gemms])}
        self.calls, launch = CallTable(len(given)), _launch_function()
        for step, runner in zip(steps, runners, strict=True):
            addresses = [Given(given[slot], offset) for each in step.arguments for (slot, offset), _ in each]
            if isinstance(runner, GeneratedKernel):
                runner.add_to(self.calls, launch, addresses)
            else:
                assert isinstance(step.spec, Call)
                runner.add_to(self.calls, step.spec, addresses, Given(given[runner]))
        self.calls.finish()

    def __call__(self, values: Values) -> Launches:
        return _TableAtSizes(self, values)

    def prepare(self, values: Values, buffers: Sequence[Buffer]) -> None:
        given = [buffers[slot].address for slot in self._slots]
        self.calls.set(values, given + [gemm.choose(numbers(values)) for gemm, numbers in self._gemms])


class _TableAtSizes(Launches):
    def __init__(self, table: LaunchTable, values: Values) -> None:
        self.context, self.count, self._table, self._values = table.context, len(table.calls.functions), table, values

    def run(self, buffers: Sequence[Buffer]) -> None:
        self._table.prepare(self._values, buffers)
        self._table.calls.run(0, self.count)

    def run_part(self, buffers: Sequence[Buffer], start: int, count: int) -> None:
        with self.context:
            if start == 0:
                self._table.prepare(self._values, buffers)
            self._table.calls.run(start, start + count)


class ChainedLaunches(Launches):
    """Tables, and between them the steps that only Python can launch."""

    def __init__(self, pieces: Sequence[Launches]) -> None:
        self.context, self.count, self._pieces = pieces[0].context, sum(piece.count for piece in pieces), pieces

    def run(self, buffers: Sequence[Buffer]) -> None:
        for piece in self._pieces:
            piece.run(buffers)

    def run_part(self, buffers: Sequence[Buffer], start: int, count: int) -> None:
        end = start + count
        for piece in self._pieces:
            if end > 0 and start < piece.count:
                piece.run_part(buffers, max(start, 0), end - max(start, 0))
            start, end = start - piece.count, end - piece.count
